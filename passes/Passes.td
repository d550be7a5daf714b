// What each pass needs and what it ensures. Pipeline.cpp sets their order.

include "mlir/Pass/PassBase.td"

class Dsx_Pass<string flag> : Pass<flag, "mlir::ModuleOp">;

defvar Hints =
    ListOption<"hints", "hints", "int64_t", "Typical values of the symbols">;
defvar Rates = Option<"rates", "rates", "std::string", "",
    "The Rates of Options.proto, as text; by default those of a CPU's core">;
defvar MicroBatches = Option<"microBatches", "microbatches", "int64_t", "0",
    "The micro-batches of a step; 0 for twice the pipeline's ranks">;

def InlineBlocks : Dsx_Pass<"dsx-inline-blocks"> {
  let summary = "Replaces calls of blocks with their bodies";
  let description = [{
    A block's forward takes the place of `dsx.call` and its backward that of
    `dsx.call_grad`. Locations get the instance's module path, and each instance
    gets its own random streams. What only an absent cotangent reaches is
    dropped, so a parameter without a gradient does not get zeros.

    Ensures that no private function is left.
  }];
}

def DequantizeWeights : Dsx_Pass<"dsx-dequantize-weights"> {
  let summary = "Has each quantized weight decoded where it is first used";
  let description = [{
    A parameter `@w` with a `codec` is stored as others, which the module declares.
    Later passes split, shard and gather those, and the backward decodes them again.
    For a matrix of `[r, c]`, after any leading dimensions:

    | Codec | `@w.codes` | `@w.scales` | `@w.factors` |
    |---|---|---|---|
    | `int8` | `i8[r, c]` | `f64[r, 1]` | |
    | `nf4` | `ui8[r, c / 2]` | `i8[r, c / 64]`, one for 64 weights | `f64[n + 1]`: what each 256 scales are divided by, then what is added to all |

    Where rows would cut NF4's runs or blocks, that tensor is flat for each matrix.
    `f64` keeps a precision from narrowing those numbers.

    Needs inlined IR. Ensures that no parameter has a codec.
  }];
}

def Simplify : Dsx_Pass<"dsx-simplify"> {
  let summary = "Folds views and identities, and merges equal ops";
  let description = [{
    Also lets matmuls and embedding gradients add into an earlier result, so a
    tied weight has one gradient buffer:

    ```mlir
    %a = dsx.matmul %x, %y            %a = dsx.matmul %x, %y
    %b = dsx.embedding_grad %g, %i    %c = dsx.embedding_grad %g, %i, %a
    %c = dsx.add %a, %b
    ```
  }];
}

def RecognizeAttention : Dsx_Pass<"dsx-recognize-attention"> {
  let summary = "Finds the structure in attention's masks and heads";
  let description = [{
    Needs simplified IR. Attention that is written out as two matmuls and a
    softmax becomes one op, with its soft cap and its sinks, if its mask is all
    structure. A mask is taken apart into conditions that must all hold.
    Inequalities between positions become `causal` and a window, and equalities
    and padding become segments. If any other condition is left, the mask stays
    dense, which is reported. Keys and values that were repeated for each head are
    passed grouped.

    ```mlir
    %mask = dsx.and %not_later, %same_document
    dsx.attention %q, %k, %v, %mask    dsx.attention %q, %k, %v, %qs, %ks {causal}
    ```
  }];
  let options = [
    Option<"documentLength", "document-length", "int64_t", "0",
           "The typical length of a document; 0 if each row is one">];
}

def ReportAttention : Dsx_Pass<"dsx-report-attention"> {
  let summary = "Says where attention cannot use the fastest kernels";
  let description = [{
    Needs the final precision. It changes nothing but the module's remarks.
  }];
  let options = [Option<"gpu", "gpu", "bool", "false", "The target is a GPU">];
}

def PackTokens : Dsx_Pass<"dsx-pack-tokens"> {
  let summary = "Runs the model on the tokens that are not padding";
  let description = [{
    Needs recognized attention. A token is dropped if it is padding to attention
    and has no label. Each op that treats all tokens alike and apart then runs on
    one row of the others, whose length is measured, provided that what it would
    have given for a dropped token is zero, or is used by such ops alone. So
    outputs, batch statistics and pooling keep the padding in. If attention has
    to keep it, nothing changes.

    ```mlir
    %y = dsx.mul %x, %x : f32[s0, s1, 8]
                         %y = dsx.mul %x, %x : f32[1, measured(0, s0*s1), 8]
    ```
  }];
}

def SetPrecision : Dsx_Pass<"dsx-set-precision"> {
  let summary = "Reads weights and computes matmuls in 16 bits";
  let description = [{
    Needs inlined IR with `f32` parameters. Matmuls, attention and convolutions
    that depend on a weight or a cotangent get 16-bit operands and results. All
    other arithmetic, inputs, outputs and the parameters' gradients stay `f32`.
    Under `fp16`, a gradient is multiplied by `dsx.loss_scale` on its way into
    16 bits and divided on its way out.

    ```mlir
    %w = dsx.weight @w : f32[4, 4]    %w = dsx.weight @w : bf16[4, 4]
                                      %n = dsx.cast %x
    %y = dsx.matmul %x, %w            %p = dsx.matmul %n, %w
                                      %y = dsx.cast %p
    ```
  }];
  let options = [
    Option<"precision", "precision", "std::string", "\"bf16\"", "bf16 or fp16">];
}

def PinRounding : Dsx_Pass<"dsx-pin-rounding"> {
  let summary = "Fixes how each op rounds, before any pass looks at the layout";
  let description = [{
    Needs the final precision. Sets `dsx.reproducible`, under which later passes
    reassociate nothing, a kernel's order of a sum follows from that sum's shape alone,
    and libraries get dense operands. This pass says which of those are `dsx.transposed`,
    and gives each op that draws from PyTorch's generator a `dsx.stream`.

    A tied embedding gets one gradient for its lookups and one for its other uses, so
    that stages need not pass either along. Fails for parameters wider than `f32`.

    ```mlir
    %h = dsx.matmul %a, %b                 %h = dsx.matmul %a, %b
    %g = dsx.embedding_grad %e, %i, %h     dsx.gradient @w %h
    dsx.gradient @w %g                     %g = dsx.embedding_grad %e, %i
                                           dsx.gradient @w %g
    ```
  }];
}

defvar Ranks = Option<"ranks", "ranks", "int64_t", "2", "The ranks along the axis">;

def SequenceParallel : Dsx_Pass<"dsx-sequence-parallel"> {
  let summary = "Gives each rank along `sp` a piece of every sequence";
  let description = [{
    Needs inlined IR. The split starts at attention, which is left `spread`, and
    propagates by each op's rule. Afterwards shapes are a rank's own, a
    `dsx.reshard` stands wherever a tensor must move, and the gradients of
    parameters are pending sums. Fails if the step has no attention.

    ```mlir
    %y = dsx.matmul %x, %w : f32[s0*s1, 8]    : f32[piece(s1, 2, sp)*s0, 8]{sp: varying}
    ```
  }];
  let options = [Ranks,
                 Option<"ring", "ring", "bool", "false",
                        "Cut sequences in a zigzag, for ring attention">];
}

def TensorParallel : Dsx_Pass<"dsx-tensor-parallel"> {
  let summary = "Gives each rank along `tp` a piece of the large weights";
  let description = [{
    Needs inlined IR. Splits start at heads, at the vocabulary, and between any
    two matmuls that can share one with no collective in between. What lies
    between those regions is split by sequence. Parameters get `splits`, unless
    the module's buckets already fix them. Fails if no weight is split.

    ```mlir
    %x = dsx.reshard %piece {from = ...}          // the whole sequence
    %h = dsx.matmul %x, %up                       // some of the features
    %y = dsx.matmul %h, %down                     // a pending sum
    %z = dsx.reshard %y {sums, to = ...}          // a piece of the sequence
    ```
  }];
  let options = [Ranks];
}

def SpreadAttention : Dsx_Pass<"dsx-spread-attention"> {
  let summary = "Brings all ranks' keys to attention that is `spread`";
  let description = [{
    In a `ring`, keys and values rotate, and the blocks' outputs merge by their
    log-sum-exps. Otherwise four reshards trade a piece of the sequence for some
    of the heads, and back. Key heads are repeated if that evens out the work.
  }];
}

def Domino : Dsx_Pass<"dsx-domino"> {
  let summary = "Runs a tensor-parallel step as two halves of its batch";
  let description = [{
    Only if the cost model expects that to be faster, given that data travels
    while the rank computes. `dsx-overlap-activations` interleaves the halves.
  }];
  let options = [Rates, Hints];
}

def ExpertParallel : Dsx_Pass<"dsx-expert-parallel"> {
  let summary = "Gives each rank along `ep` some of the experts";
  let description = [{
    After each `dsx.route` the ranks exchange their counts. Dispatched rows
    migrate to their experts, where their number is a `measured` size, and come
    back before they are combined. Fails if the step has no route.
  }];
  let options = [Ranks];
}

def CutStages : Dsx_Pass<"dsx-cut-stages"> {
  let summary = "Cuts `@step` into a function for each stage of a pipeline";
  let description = [{
    Needs inlined IR. The cuts even out the stages' estimated times, forward and
    backward together, at places where little is sent. A value that needs no
    weight is recomputed in each stage if that is quicker than sending it.
    Each stage that uses a parameter holds it and gives its own term of the
    gradient. If the module declares buckets, the cuts follow their `stages`.

    ```mlir
    dsx.func @step {                  dsx.func @step0 {
      %h = dsx.matmul %x, %a            %h = dsx.matmul %x, %a
                                        dsx.send %h {index = 0}
                                      }
                                      dsx.func @step1 {
                                        %h = dsx.receive {index = 0}
      %y = dsx.matmul %h, %b            %y = dsx.matmul %h, %b
    }                                 }
    ```
  }];
  let options = [
    Option<"ranks", "ranks", "int", "2", "The number of ranks in a pipeline">,
    Option<"schedule", "schedule", "std::string", "\"1f1b\"",
           "gpipe, 1f1b, interleaved, zb or zbv">,
    ListOption<"cutAt", "cut-at", "std::string",
               "The module that each stage after the first starts with">,
    Rates, Hints];
}

def BucketState : Dsx_Pass<"dsx-bucket-state"> {
  let summary = "Lays parameters and their gradients out in buckets";
  let description = [{
    Needs inlined IR. Buckets fill in the order of first use; frozen parameters,
    each element type, each set of stages and each of split axes have their own. If state is to be
    split, the smallest tensors, up to 1% of the parameters, go into `whole`
    buckets. Buckets that the module already declares are kept.

    ```mlir
    %w = dsx.weight @w                %b = dsx.read @bucket0
                                      %w = dsx.unpack @w %b {offset = 0}
    dsx.gradient @w %g                %p = dsx.pack @bucket0 %g {members = [@w]}
                                      dsx.accumulate @bucket0 %p {scale = 1.0}
    ```
  }];
  let options = [
    Option<"bucketBytes", "bucket-bytes", "int64_t", "0",
           "The size that a bucket stays under; 0 chooses from the model's">,
    Option<"shards", "shards", "int64_t", "1",
           "The number of slices that buckets will be split into">,
    Option<"linkBytes", "link-bytes", "int64_t", "0",
           "The link's latency times its bandwidth; 0 if unknown">,
    Option<"granule", "granule", "int64_t", "0",
           "A number of elements that large buckets are a multiple of">];
}

def DataParallel : Dsx_Pass<"dsx-data-parallel"> {
  let summary = "Gives each rank its own batch and averages the gradients";
  let description = [{
    Needs buckets. Adds `dp`, or `replica` and `shard`, to the mesh, less what is
    `ep` already. What depends on the batch becomes `varying`. Packed gradients
    become pending sums, which are all-reduced over every rank of the stage that
    has the same weights and scaled by 1/dp. Buffers are each rank's own. One
    rank leaves the IR as it is.

    ```mlir
    %p = dsx.pack @bucket0 %g         : f32[64]{dp: partial}
    %d = dsx.defer @bucket0 %p
    %t = dsx.all_reduce %d {axis = "dp"}
    %s = dsx.wait %t                  : f32[64]
    dsx.accumulate @bucket0 %s {scale = 0.5}
    ```
  }];
  let options = [
    Option<"ranks", "ranks", "int64_t", "2", "The number of data ranks">,
    Option<"shards", "shards", "int64_t", "0",
           "The size of an inner axis for state to be split over, if any">];
}

def Zero : Dsx_Pass<"dsx-zero"> {
  let summary = "Splits weights, gradients and so optimizer state over ranks";
  let description = [{
    Needs `dsx-data-parallel`. Buckets are split over the data axes other than
    `replica`, together with `sp`. Experts are not split over `ep` again. The
    reads of them become all-gathers, and all-reduces reduce-scatters. A cast to
    16 bits moves before the gather. At stages 1 and 2 the buckets are
    `resident`. Stage 1 also keeps room for whole gradients, so that
    micro-batches need one reduction in all.

    ```mlir
    %b = dsx.read @bucket0 : f32[64]  %b = dsx.read @bucket0 : f32[32]{dp: split 0}
                                      %t = dsx.all_gather %b {axis = "dp"}
                                      %w = dsx.wait %t : f32[64]
    ```
  }];
  let options = [Option<"stage", "stage", "int", "3", "1, 2 or 3">];
}

def SplitPhases : Dsx_Pass<"dsx-split-phases"> {
  let summary = "Cuts `@step` into `@forward` and `@backward`";
  let description = [{
    A minimum cut chooses the fewest bytes to save, given that elementwise ops
    and views can be recomputed, except for residual sums. Weights are never
    saved: the backward reads or gathers them again. Which buckets it gathers
    does not depend on sizes, so ranks that compile for different shapes still
    agree.

    Above `level` 0, matmuls and other costly ops can be recomputed too, and
    the cut weighs their time against the bytes. Time counts less at each level,
    and at 255 not at all. At 256, every other residual sum may go as well. 257
    ignores the bytes, and shows the earliest that any level needs each weight.

    What the model checkpoints, which its locations say, is free at any level.
    Only what leaves such a region has to be saved.
  }];
  let options = [
    Option<"level", "level", "int64_t", "0", "How readily to recompute">,
    Option<"checkpoints", "checkpoints", "bool", "true",
           "Honour the model's own checkpointing">,
    Option<"resends", "resends", "bool", "false",
           "All ranks have this level, so from 255 on tokens may go to their experts again">,
    Rates, Hints];
}

def ChunkLogits : Dsx_Pass<"dsx-chunk-logits"> {
  let summary = "Runs the output layer and its loss on the labelled tokens, in chunks";
  let description = [{
    Needs joint functions, and acts on large vocabularies. The first chunk's
    logits are saved, and the backward computes the others again. A chunk has so
    many rows that small batches need just one, and the rest are empty.

    Logits that are an output stay whole, unless they are to be deferred. For
    output 1 the function then returns the operands of the output layer, after its
    other outputs, and `@output1_compute` takes those, under the same indices.
  }];
  let options = [
    Option<"defers", "defer", "bool", "false", "Defer logits that are an output">,
    Option<"skips", "skip", "bool", "true", "Leave out tokens without a label">,
    Option<"rows", "rows", "int64_t", "0",
           "The rows that a chunk may have in any case; 0 for 2^24 logits">, Hints];
}

def Chunk : Dsx_Pass<"dsx-chunk"> {
  let summary = "Computes large temporaries a part at a time";
  let description = [{
    Needs split phases. Starting from a matmul that widens its rows, as an MLP's
    and the output layer's do, it follows the sharding rules through all the wide
    values, and runs their ops on one chunk of the rows after another. Attention
    and its projections go by groups of heads. Results are joined or added up. A
    region is left alone if a wide value has to exist whole, say to be saved.

    ```mlir
    %z = dsx.matmul %x, %w            %z0 = dsx.matmul %x0, %w
    %l = dsx.cross_entropy %z, %t     %l0 = dsx.cross_entropy %z0, %t0
                                      ...
                                      %l = dsx.concat %l0, %l1
    ```
  }];
  let options = [
    Option<"rows", "rows", "int64_t", "1", "The fewest rows of a chunk">, Hints];
}

def KeepGathered : Dsx_Pass<"dsx-keep-gathered"> {
  let summary = "Uses the gathered weights that `resident` buckets keep";
  let description = [{
    Needs split phases. The forward refreshes resident buckets, and the backward
    just reads them.
  }];
}

def DelayWeightGrads : Dsx_Pass<"dsx-delay-weight-grads"> {
  let summary = "Lets a backward recompute a layer's input in a kernel that it runs anyway";
  let description = [{
    Needs split phases. A weight's gradient needs the layer's input, which is often
    recomputed from what the backward of a norm or an activation reads a few
    matmuls later. The weight's matmul moves after that backward, so that both fuse.
  }];
}

def OrderProducts : Dsx_Pass<"dsx-order-products"> {
  let summary = "Frees large gathered weights before their gradient is made";
  let description = [{
    Needs split phases. Of a linear layer's two matmuls in a backward, the one
    that reads the gathered weights moves first if it narrows eightfold or more,
    as that of a vocabulary does.
  }];
}

def NarrowWeights : Dsx_Pass<"dsx-narrow-weights"> {
  let summary = "Reads the 16-bit weights that `narrowed` buckets keep, and casts none";
  let description = [{
    A `resident` bucket has the room already, and is always narrowed. No bucket is
    if it is frozen, offloaded, `copied`, or whole on each rank.
  }];
  let options = [
    Option<"all", "all", "bool", "false", "Narrow each bucket that can be">];
}

def Offload : Dsx_Pass<"dsx-offload"> {
  let summary = "Marks what lies off the device between its uses";
  let description = [{
    Marks saved values, and the buckets that are neither `whole` nor `fixed`.
    Codegen then brings each into the arena a little ahead of its use, and writes
    it back under the work that follows.
  }];
  let options = [
    Option<"optimizer", "optimizer", "bool", "false", "Gradients and optimizer state">,
    Option<"parameters", "parameters", "bool", "false", "Weights">,
    Option<"activations", "activations", "bool", "false", "Saved values">];
}

def SpecializeBackward : Dsx_Pass<"dsx-specialize-backward"> {
  let summary = "Drops the part of `@backward` that no cotangent reaches";
  let description = [{
    Needs split phases, and leaves the forward alone, so one forward serves
    every specialisation. A gradient that a stage no longer has is not sent.
    Ensures that no `dsx.reached` is left.
  }];
  let options = [
    Option<"all", "all", "bool", "false", "A gradient arrives for every output">,
    ListOption<"outputs", "outputs", "int64_t",
               "The outputs that a gradient arrives for">];
}

def SplitWeightGrads : Dsx_Pass<"dsx-split-weight-grads"> {
  let summary = "Moves what no other stage waits for into `@weight_grad`";
  let description = [{
    Needs specialised backwards, and acts only under `zb` and `zbv`. Matmuls
    that no message or input gradient depends on move, with all that follows
    from them. What they need is saved or recomputed as in
    `dsx-split-phases`.
  }];
}

def CollectGradients : Dsx_Pass<"dsx-collect-gradients"> {
  let summary = "Reduces the gradients of `accumulated` buckets once a step";
  let description = [{
    Each micro-batch adds to the rank's running sum in place. Each rank's
    `@reduce` then sums over the data ranks, and over the stages that share the
    bucket. Where there are neither, the running sum is the gradient itself. The
    first stage can also reduce its own buckets within its last backward.

    ```mlir
    %g = dsx.matmul %a, %b            %s = dsx.accumulated @w {bucket = @bucket0}
    %p = dsx.pack @bucket0 %g         %g = dsx.matmul %a, %b, %s
    ...                               dsx.accumulate_local @w %g {bucket = @bucket0}
    ```
  }];
}

def BinGradients : Dsx_Pass<"dsx-bin-gradients"> {
  let summary = "Adds gradients up in binned sums, whose order does not matter";
  let description = [{
    Needs `dsx-pin-rounding` and split phases, and takes the place of
    `dsx-collect-gradients`. Each bucket carries a binned sum from one micro-batch to the
    next. Where ZeRO would reduce-scatter each time, that is of the rank's slice, and the
    terms come by an all-to-all. Otherwise it is of the whole bucket.

    `@reduce` adds the ranks' sums up, rounds them once, and leaves them empty. It gives
    the sum and not the mean. Ensures that no collective adds floats.

    ```mlir
    %t = dsx.reduce_scatter %p     %t = dsx.all_to_all %p
    %g = dsx.wait %t               %b = dsx.bin (dsx.wait %t), %width
    dsx.accumulate @bucket0 %g     %r = dsx.reduce %b {kind = "binned"}
                                   dsx.carry (dsx.binned_add (dsx.carried), %r)
    ```
  }];
}

def ScheduleStages : Dsx_Pass<"dsx-schedule-stages"> {
  let summary = "Writes each rank's schedule for a count of micro-batches";
  let description = [{
    Records estimates in the `dsx.pipeline`, unless it is `fixed`. Those are all
    that a schedule is made from, so a module of just that op gives the schedule
    for another count. The simulator adds each rank's pipeline bubble.
  }];
  let options = [MicroBatches, Rates, Hints];
}

def OrderCollectives : Dsx_Pass<"dsx-order-collectives"> {
  let summary = "Gathers and reduces buckets in the order of an earlier compile";
  let description = [{
    A graph for one row may lack a sum or a broadcast, and so reach its buckets
    in another order than a peer's graph for many. So the first compile records
    each bucket's `turns`. In later ones, a gather or reduction that comes late
    moves up, with the ops that it needs.
  }];
}

def StartMoves : Dsx_Pass<"dsx-start-moves"> {
  let summary = "Turns reshards, rotations and migrations into collectives";
  let description = [{
    ```mlir
    %y = dsx.reshard %x {sums, to = ...}    %t = dsx.reduce_scatter %x {activation, to = ...}
                                            %y = dsx.wait %t
    ```
  }];
}

def OverlapActivations : Dsx_Pass<"dsx-overlap-activations"> {
  let summary = "Puts matmuls between the collectives of activations and their waits";
  let description = [{
    Ops that the next few collectives need come first, and others, such as the
    gradients of weights, run while those are under way. Collectives over data
    ranks keep their order.
  }];
}

def ReplaceAveraging : Dsx_Pass<"dsx-replace-averaging"> {
  let summary = "Leaves each data rank its own gradients, or hands them to a hook";
  let description = [{
    Needs buckets that are not split over data ranks. Sums over `sp`, `tp` and
    `pp` stay. An optimizer that compresses, or `dsx.average` on the weights,
    then keeps the ranks together.

    ```mlir
    %t = dsx.all_reduce %p {axis = "dp"}       %t = dsx.call_back @bucket0 %p
    %g = dsx.wait %t                           %g = dsx.wait %t
    dsx.accumulate @bucket0 %g {scale = 0.5}   dsx.accumulate @bucket0 %g {scale = 1.0}
    ```
  }];
  let options = [
    Option<"hook", "hook", "bool", "false", "Call back for each bucket">];
}

def ChooseCodecs : Dsx_Pass<"dsx-choose-codecs"> {
  let summary = "Marks the messages to compress with a `codec`";
  let description = [{
    With `fp8`, weights and activations get `e4m3`, and gradients `e5m2`. An
    activation is compressed row by row, so its last dimension must be fixed and
    whole; a remark names those where it is not. Integers, rows of under 8
    elements, and what depends on no weight stay exact.
  }];
  let options = [
    Option<"fp8", "fp8", "bool", "false", "Send in fp8 what has no other codec">,
    Option<"weights", "weights", "std::string", "", "The codec of weights">,
    Option<"gradients", "gradients", "std::string", "",
           "The codec of the weights' gradients">];
}

def SplitCollectives : Dsx_Pass<"dsx-split-collectives"> {
  let summary = "Takes collectives apart into hops";
  let description = [{
    A bucket that travels along an axis with several ranks in each of several
    hosts is added up within the host first, and gathered within it last. An
    all-reduce with a codec becomes a reduce-scatter and a gather, so that sums
    are made in `f32` and all ranks decode the same bytes. Each hop keeps the
    codec.

    ```mlir
    dsx.reduce_scatter %g {axis = "dp"}     dsx.reduce_scatter %g {axis = "dp%8"}
                                            dsx.reduce_scatter %h {axis = "dp/8"}
    ```
  }];
  let options = [
    Option<"hostRanks", "host-ranks", "int64_t", "0", "The ranks in each host">,
    Option<"hostCopy", "host-copy", "bool", "false",
           "Save what was gathered across hosts for the backward">,
    Option<"copyWeights", "copy-weights", "bool", "false",
           "Keep gathered weights apart from the rank's own, as a codec needs">];
}

def Fp8Matmul : Dsx_Pass<"dsx-fp8-matmul"> {
  let summary = "Gives linear layers' matmuls scaled fp8 operands";
  let description = [{
    Inputs and weights become `f8E4M3FN` and gradients `f8E5M2`, each with one
    scale from its greatest element. Both sizes of the weight must be multiples of
    16; a remark names the other layers.
  }];
  let options = [Option<"native", "native", "bool", "false",
      "Call libtorch's scaled matmul; otherwise multiply the same codes in f32">];
}

def SampleGradients : Dsx_Pass<"dsx-sample-gradients"> {
  let summary = "Gives the caller a few elements of the rank's own gradients";
  let description = [{
    Sets `dsx.samples`. Each `dsx.pack` then also writes up to 256 evenly spaced
    elements to the caller, who can tell from those which rank had a NaN before it was
    reduced. An op for that would keep the bucket from being reduced in place.
  }];
}

def InspectValues : Dsx_Pass<"dsx-inspect-values"> {
  let summary = "Shows the caller each float that the forward and the backward compute";
  let description = [{
    Needs started collectives, and gradients that are still packed. A `dsx.inspect`
    follows each op, so none are fused. Gradients are shown and then dropped, and so
    the program changes no state.

    ```mlir
    %y = dsx.log %x     %y = dsx.log %x
                        dsx.inspect %y, %x {index = 5, op = "log", sources = [4], ...}
    ```
  }];
}

def ExpandCodecs : Dsx_Pass<"dsx-expand-codecs"> {
  let summary = "Wraps each `codec` around its collective, as ops that can be fused";
  let description = [{
    The tensor is cut into blocks, and each is sent as its codes and an `f32`
    scale. A reduce-scatter becomes an all-to-all, whose parts are decoded and
    added in `f32`. `loco` is `int4` plus the running mean of earlier errors,
    which `dsx.carry` keeps.

    Ensures that no op has a `codec`.
  }];
}

def Overlap : Dsx_Pass<"dsx-overlap"> {
  let summary = "Moves communication under computation";
  let description = [{
    Each gather starts `depth` buckets ahead of its use. Each reduction is awaited
    only when as many further buckets of gradients are complete. So one more than
    that of each kind is live at a time. An update starts all the collectives that
    it can before it waits for any.
  }];
  let options = [Option<"depth", "depth", "int64_t", "1",
                        "The buckets that may be under way">];
}

def AssignOwners : Dsx_Pass<"dsx-assign-owners"> {
  let summary = "Has one rank iterate on each whole matrix of a `dsx.muon`";
  let description = [{
    Momentum and weights stay in their pieces. Each matrix gets one owner among all
    ranks, so that FLOPs are even, and as far as that allows the rank that has most of
    it. Its pieces go there in `bf16`, and the result goes to every rank that has one.

    That takes a few rounds of two all-to-alls. A round's pieces travel during the
    iteration of the round before, and its results during that of the next. Matrices
    of one shape in a round are a batch. The result is the program of one `rank`.
  }];
  let options = [Option<"rank", "rank", "int64_t", "0",
                        "The rank to compile for">];
}

def ExpandDequantize : Dsx_Pass<"dsx-expand-dequantize"> {
  let summary = "Writes `dsx.dequantize` as ops that can be fused";
  let description = [{
    The bits of an NF4 code choose among its 16 values by a tree of selects, so a
    weight is one kernel that reads no table.
  }];
}

def ExpandConvolutions : Dsx_Pass<"dsx-expand-convolutions"> {
  let summary = "Writes causal convolutions as ops that can be fused";
  let description = [{
    Each becomes a sum of shifted slices, in at least `f32`.
  }];
}

def ExpandLosses : Dsx_Pass<"dsx-expand-losses"> {
  let summary = "Writes cross-entropy as ops that can be fused";
  let description = [{
    No table of log-probabilities is stored: the forward reduces the logits, and
    the backward makes its result from them and the log-sum-exp.
  }];
}

def ExpandUpdate : Dsx_Pass<"dsx-expand-update"> {
  let summary = "Writes the optimizer's ops as ops that can be fused";
  let description = [{
    The gradient norm gets one all-reduce for all split pieces together, and
    counts replicated tensors once. Clipping and the update then fuse into one
    pass over each segment, with the decoding and encoding of state in 8 bits.

    Under `dsx.reproducible`, norms are sums of integers, so that they do not depend on
    the pieces. That takes two more passes over the elements, which find the scale.
  }];
}

def DistributeConcats : Dsx_Pass<"dsx-distribute-concats"> {
  let summary = "Moves concatenations after the elementwise ops around them";
  let description = [{
    For a few pieces of the last dimension, as in a rotary embedding,
    `concat(a, b) * c` becomes `concat(a * c[:n], b * c[n:])`. Slices move the
    other way, to the tensors that are stored in any case.
  }];
}

def RefineShapes : Dsx_Pass<"dsx-refine-shapes"> {
  let summary = "Takes reshapes out from between ops that can be fused";
  let description = [{
    Where a reshape only cuts or joins dimensions, all connected ops on its
    coarser side take the finer shape: `reshape(a + b) * c` becomes
    `(reshape(a) + reshape(b)) * c`. Leaves reshapes for `dsx-simplify` to fold.
  }];
}

def MergePermutations : Dsx_Pass<"dsx-merge-permutations"> {
  let summary = "Lets the kernels beside a sort by experts read rows out of order";
  let description = [{
    What a `dsx.dispatch` alone needs is computed in the sorted order, so tokens
    are not first repeated for each of their experts. What follows a `dsx.combine`
    reads the sorted rows. Both use `dsx.take`.
  }];
}

def SumColumnsByRows : Dsx_Pass<"dsx-sum-columns-by-rows"> {
  let summary = "Moves most of a sum over tokens into a kernel that reduces their rows";
  let description = [{
    The gradient of a norm's weight sums the columns of values whose rows the
    gradient of its input sums. It becomes a `dsx.partial_sums`, which fuses with the
    latter, and a small `dsx.reduce`.
  }];
}

def Fuse : Dsx_Pass<"dsx-fuse"> {
  let summary = "Groups elementwise ops and reductions into `dsx.fusion` ops";
  let description = [{
    A group grows along dataflow until an op outside it needs one of its values.
    Constants, iotas and random numbers are copied into each group that uses
    them. Views stay outside, as strides of the operands. A later group of the
    same shape then moves up into the one that feeds it, if that holds no more
    memory. A group computes a value again if it then reads no more than before,
    and the value need not be stored. The pieces of a concatenation share a group.

    Ensures that every op that can be fused is in a fusion.
  }];
}

def Verify : Dsx_Pass<"dsx-verify"> {
  let summary = "Checks layouts and collectives across ops";
  let description = [{
    Refuses a varying value that passes for replicated, a pending sum that is
    not reduced exactly once, a collective along a wrong axis or not awaited
    exactly once, and gradients that are not scaled and accumulated exactly
    once. It follows weights and gradients to their buckets, and refuses weights
    that are read before their refresh or gathered out of their `turns`, and a
    size that is used before it is measured. Under `dsx.reproducible` it refuses a
    collective that adds floats. All data ranks run the same
    functions, and wait only for what they started, so their collectives cannot
    deadlock.
  }];
}

def VerifyPipeline : Dsx_Pass<"dsx-verify-pipeline"> {
  let summary = "Checks messages, holders and the schedule of a pipeline";
  let description = [{
    Refuses a send without its receive, a use of a bucket on a rank that lacks
    it, and accumulated gradients that are never reduced. It then plays all ranks'
    schedules through, with each send blocking until it is received, and refuses
    one that deadlocks or mixes up its messages. Last, it does so with the
    functions' collectives too, each on the stream of its axis.
  }];
}
