// All ops of the dialect, by family.

include "dialect/StructureOps.td"
include "dialect/TensorOps.td"
include "dialect/UpdateOps.td"
include "dialect/NetworkOps.td"
include "dialect/ScanOps.td"
include "dialect/ExpertOps.td"
include "dialect/EagerOps.td"
include "dialect/StateOps.td"
include "dialect/SplitOps.td"
include "dialect/CollectiveOps.td"
include "dialect/PipelineOps.td"
include "dialect/BinnedOps.td"
