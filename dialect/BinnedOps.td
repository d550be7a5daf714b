// Sums of floats that do not depend on the order of their terms.

include "dialect/TensorOps.td"

def BinWidthOp : Dsx_Op<"bin_width", [Pure]> {
  let summary = "The `i32[]` number of bits in a bin of a binned sum";
  let description = [{
    The caller passes it, from 12 to 24, and keeps it the same from a sum's first term
    to its rounding. That sum must have fewer than `2^(29 - width)` terms.
  }];
  let results = (outs Dsx_Tensor:$result);
}

class Dsx_BinnedOp<string mnemonic, string text, dag operands>
    : Dsx_ElementwiseOp<mnemonic, text, operands> {
  let hasVerifier = 1;
}

def BinOp : Dsx_BinnedOp<"bin", "An `f32` as a binned sum of one term, in an `i64`",
    (ins Dsx_Tensor:$input, Dsx_Tensor:$width)> {
  let description = [{
    The range of exponents is cut into fixed bins of `width` bits. A binned sum has the
    number of the highest bin that any of its terms reached, and an integer for that bin
    and one for the next lower. Nothing is carried between those, so each term adds what
    it would in any other order. Zero is the empty sum.

    A term loses at most `2^-width` of the greatest term. Subnormal numbers count as
    zero, and infinities as NaN.
  }];
}

def BinnedAddOp : Dsx_BinnedOp<"binned_add", "Adds two binned sums, associatively",
    (ins Dsx_Tensor:$lhs, Dsx_Tensor:$rhs)> {
  let description = [{ A `dsx.reduce` of the kind `binned` does the same. }];
}

def UnbinOp : Dsx_BinnedOp<"unbin", "The nearest `f32` to a binned sum",
    (ins Dsx_Tensor:$input, Dsx_Tensor:$width)>;
