add_executable(dsx-opt
  DsxOpt.cpp Flags.cpp Planning.cpp UnusedLlvm.cpp)
target_link_libraries(dsx-opt PRIVATE
  dsx_planner dsx_passes dsx_codegen dsx_dialect dsx_options dsx_program
  dsx_mlir_libraries)
target_link_options(dsx-opt PRIVATE $<$<CONFIG:Release>:-s>)

# See UnusedLlvm.cpp.
set(unused ${LLVM_TARGETS_TO_BUILD})
list(REMOVE_ITEM unused ${LLVM_NATIVE_ARCH} NVPTX)
foreach(target ${unused})
  foreach(part Target TargetInfo TargetMC AsmPrinter AsmParser)
    target_link_options(dsx-opt PRIVATE
      -Wl,--defsym=LLVMInitialize${target}${part}=dsxSkipBackEnd)
  endforeach()
endforeach()

# A development build puts it where the package looks for it.
if(NOT SKBUILD)
  set_target_properties(dsx-opt PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/frontend/dsx/bin)
endif()
set_target_properties(dsx-opt PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS dsx-opt DESTINATION dsx/bin)
