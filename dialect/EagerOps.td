// What the caller's Python does within a function: graph breaks, and inspections.

include "dialect/Base.td"

def EagerOp : Dsx_Op<"eager", [MemoryEffects<[MemWrite]>]> {
  let summary = "The forward of a module that could not be captured";
  let description = [{
    The caller of the program runs the module, which it knows by `index`. The
    first `weights` operands are the module's parameters. The op is never split,
    merged, dropped or recomputed, and holds no collective, so ranks may
    take different branches inside it.

    The ticket is a scalar that stands for what the caller keeps for the
    backward.

    ```mlir
    %ticket, %y = dsx.eager %w, %x {index = 0, weights = 1}
        : (f32[8, 8], f32[s0, 8]) -> i1[], f32[s0, 8]
    ```
  }];
  let arguments = (ins Variadic<Dsx_Tensor>:$inputs, I64Attr:$index,
                       I64Attr:$weights);
  let results = (outs Dsx_Tensor:$ticket, Variadic<Dsx_Tensor>:$outputs);
}

def EagerGradOp : Dsx_Op<"eager_grad", [MemoryEffects<[MemWrite]>]> {
  let summary = "The backward of a `dsx.eager`";
  let description = [{
    After the ticket come the parameters again, since the caller does not keep
    them, and then the cotangents. It gives a gradient for each operand of the
    forward that takes one: zeros, if the module did not use that operand. In a
    pipeline it runs in the stage of its forward.

    ```mlir
    %dw, %dx = dsx.eager_grad %ticket, %w, %dy {index = 0, weights = 1}
        : (i1[], f32[8, 8], f32[s0, 8]) -> f32[8, 8], f32[s0, 8]
    ```
  }];
  let arguments = (ins Dsx_Tensor:$ticket, Variadic<Dsx_Tensor>:$inputs,
                       I64Attr:$index, I64Attr:$weights);
  let results = (outs Variadic<Dsx_Tensor>:$outputs);
}

def InspectOp : Dsx_Op<"inspect"> {
  let summary = "Shows the caller a value, and what it was computed from";
  let description = [{
    After the value come the operands of the `op` that made it. `sources` has, for each,
    the `index` under which it was shown, or -1. `text` is a module of that op alone, and
    the last operands here are the values of its symbols. An op `moves` if it computes
    nothing.

    Where a value enters or leaves the rank, `op` says how, and `name` which it is:

    | `op` | `name` |
    |---|---|
    | `input`, `weight`, `gradient` | That of the input or the parameter |
    | `output`, `cotangent` | The output's index |
    | `send`, `receive` | The same at both ends of a message or a collective along `axis` |

    `batch_dim` counts the batch's rows, or if it is `flattened` a multiple of them.
  }];
  let arguments = (ins Dsx_Tensor:$value, Variadic<Dsx_Tensor>:$inputs,
                       I32Attr:$index, StrAttr:$op, OptionalAttr<StrAttr>:$name,
                       DenseI64ArrayAttr:$sources, OptionalAttr<StrAttr>:$axis,
                       UnitAttr:$elementwise, UnitAttr:$moves,
                       OptionalAttr<I64Attr>:$batch_dim, UnitAttr:$flattened,
                       OptionalAttr<StrAttr>:$text);
  let hasVerifier = 0;
}
