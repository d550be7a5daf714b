dsx_compiler_library(dsx_dialect
  Arithmetic.cpp
  BinnedOps.cpp
  Builder.cpp
  CollectiveOps.cpp
  Dialect.cpp
  EagerOps.cpp
  ExpertOps.cpp
  Limits.cpp
  Mesh.cpp
  NetworkOps.cpp
  PipelineOps.cpp
  ScanOps.cpp
  Size.cpp
  SizeBounds.cpp
  SizeSyntax.cpp
  Split.cpp
  SplitOps.cpp
  StateOps.cpp
  StructureOps.cpp
  Syntax.cpp
  TensorOps.cpp
  Types.cpp
  UpdateOps.cpp)

dsx_tablegen(dsx_dialect Ops.td Dialect.h.inc -gen-dialect-decls)
dsx_tablegen(dsx_dialect Ops.td Dialect.cpp.inc -gen-dialect-defs)
dsx_tablegen(dsx_dialect Ops.td Attributes.h.inc -gen-attrdef-decls)
dsx_tablegen(dsx_dialect Ops.td Attributes.cpp.inc -gen-attrdef-defs)
dsx_tablegen(dsx_dialect Ops.td Types.h.inc -gen-typedef-decls)
dsx_tablegen(dsx_dialect Ops.td Types.cpp.inc -gen-typedef-defs)
dsx_tablegen(dsx_dialect Base.td Interfaces.h.inc -gen-op-interface-decls)
dsx_tablegen(dsx_dialect Base.td Interfaces.cpp.inc -gen-op-interface-defs)
dsx_tablegen(dsx_dialect Ops.td Ops.h.inc -gen-op-decls)
dsx_tablegen(dsx_dialect Ops.td Ops.cpp.inc -gen-op-defs)
