// The stages of a pipeline, the messages between them and their schedule.

include "dialect/Base.td"

class Dsx_PlanOp<string mnemonic>
    : Op<Dsx_Dialect, mnemonic, [HasParent<"mlir::ModuleOp">]> {
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def PipelineOp : Dsx_PlanOp<"pipeline"> {
  let summary = "Declares the stages that the step is cut into";
  let description = [{
    `ranks` has each stage's place along the mesh axis `pp`, and `starts` the
    module that it starts in. The functions of stage 2 are `@step2`, or
    `@forward2`, `@backward2` and `@weight_grad2`. `@reduce1` is what rank 1 runs
    after its last micro-batch.

    A schedule for any count of micro-batches can be made from the four estimated
    `nanoseconds` of each stage: forward, backward, weight gradients, its message.
    A `fixed` pipeline comes from an earlier compile, and passes keep all of this.

    ```mlir
    dsx.pipeline {ranks = array<i64: 0, 1>, schedule = "1f1b",
                  starts = ["embed", "layers.5"]}
    ```
  }];
  let arguments = (ins StrAttr:$schedule, DenseI64ArrayAttr:$ranks,
                       StrArrayAttr:$starts,
                       OptionalAttr<DenseI64ArrayAttr>:$nanoseconds,
                       UnitAttr:$fixed);
  let extraClassDeclaration = [{
    int64_t getNumStages() { return std::ssize(getRanks()); }
    int64_t getNumRanks() { return *llvm::max_element(getRanks()) + 1; }
  }];
}

def ScheduleOp : Dsx_PlanOp<"schedule"> {
  let summary = "What one rank of the pipeline does in a step, in order";
  let description = [{
    In `steps`, `F2.5` is the forward of stage 2 on micro-batch 5, `B` a backward
    and `W` its weight gradients. `>` starts to send what that work produced, and
    `<` to receive it. The other attributes are what the simulator found.

    ```mlir
    dsx.schedule {idle_percent = 50, rank = 1,
                  steps = "<F0.0 F1.0 B1.0 >B1.0", timeline = "..F0B0--...."}
    ```
  }];
  let arguments = (ins Dsx_Index:$rank, StrAttr:$steps, StrAttr:$timeline,
                       Dsx_Index:$idle_percent);
  let extraClassDeclaration = [{
    /// Nothing if `steps` cannot be read.
    std::optional<std::vector<ScheduleEntry>> parseSteps();
  }];
}

def SendOp : Dsx_Op<"send"> {
  let summary = "Passes a tensor to the next stage that runs";
  let description = [{
    From a forward that is the stage after, and from a backward the one before.
    The schedule says when it travels. A value that skips a stage is sent on
    under the index that it came with, and is not copied.
  }];
  let arguments = (ins Dsx_Tensor:$value, Dsx_Index:$index,
                       OptionalAttr<StrAttr>:$codec);
  let hasVerifier = 0;
}

def ReceiveOp : Dsx_Op<"receive", [NamesResults]> {
  let summary = "The tensor that the neighbouring stage sent under `index`";
  let description = [{
    A `gradient` depends on a cotangent. Like one, it starts a backward.
  }];
  let arguments = (ins Dsx_Index:$index, UnitAttr:$gradient,
                       OptionalAttr<StrAttr>:$codec);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def AccumulatedOp : Dsx_Op<"accumulated", [UsesSymbol]> {
  let summary = "A parameter's gradient, summed over the micro-batches so far";
  let arguments = (ins FlatSymbolRefAttr:$target, FlatSymbolRefAttr:$bucket);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}

def AccumulateLocalOp : Dsx_Op<"accumulate_local", [UsesSymbol]> {
  let summary = "Replaces what `dsx.accumulated` gives, in place";
  let arguments = (ins FlatSymbolRefAttr:$target, Dsx_Tensor:$value,
                       FlatSymbolRefAttr:$bucket);
  let hasVerifier = 0;
}

def DeferredOp : Dsx_Op<"deferred", [UsesSymbol]> {
  let summary = "All that this rank has accumulated for a bucket";
  let description = [{
    If that is nothing, the ops that depend on the result do not run.
  }];
  let arguments = (ins FlatSymbolRefAttr:$target);
  let results = (outs Dsx_Tensor:$result);
  let hasVerifier = 0;
}
