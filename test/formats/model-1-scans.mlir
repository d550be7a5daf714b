module attributes {dsx.format = 1 : i64} {
  dsx.parameter @taps : f32[8, 4]
  dsx.parameter @scale : f32[8]
  dsx.parameter @base.weight {frozen, codec = "nf4"} : f32[8, 8]
  dsx.parameter @base.weight.codes {frozen} : ui8[32]
  dsx.parameter @base.weight.scales {frozen} : i8[1]
  dsx.parameter @base.weight.factors {frozen} : f64[2]
  dsx.func @step {
    %0 = dsx.input {index = 0, name = "x"} : f32[s0, s1, 8]
    %1 = dsx.weight @taps : f32[8, 4]
    %2 = dsx.causal_conv %0, %1 : (f32[s0, s1, 8], f32[8, 4]) -> f32[s0, s1, 8] loc(#loc0)
    %3 = dsx.weight @base.weight : f32[8, 8]
    %4 = dsx.transpose %3 {permutation = array<i64: 1, 0>} : f32[8, 8] loc(#loc1)
    %5 = dsx.reshape %2 : (f32[s0, s1, 8]) -> f32[s0*s1, 8] loc(#loc1)
    %6 = dsx.matmul %5, %4 : (f32[s0*s1, 8], f32[8, 8]) -> f32[s0*s1, 8] loc(#loc1)
    %7 = dsx.reshape %6 : (f32[s0*s1, 8]) -> f32[s0, s1, 8] loc(#loc1)
    %8 = dsx.weight @scale : f32[8]
    %9 = dsx.aten %7, %8 {op = "users::gate", args = [#dsx.operand<0>, #dsx.operand<1>, unit], factors = [array<i64: 1, -1, 1>, array<i64: 0, -1, 0>, array<i64: 2, 0, 2>]} : (f32[s0, s1, 8], f32[8]) -> f32[s0, s1, 8] loc(#loc0)
    %10 = dsx.reshape %9 : (f32[s0, s1, 8]) -> f32[s0, s1, 2, 4] loc(#loc0)
    %11 = dsx.reduce %10 {kind = "sum", dims = array<i64: 3>} : (f32[s0, s1, 2, 4]) -> f32[s0, s1, 2, 1] loc(#loc2)
    %12 = dsx.reshape %11 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2] loc(#loc2)
    %13 = dsx.exp %12 : f32[s0, s1, 2] loc(#loc2)
    %14 = dsx.neg %13 : f32[s0, s1, 2] loc(#loc2)
    %15 = dsx.reduce %10 {kind = "sum", dims = array<i64: 3>} : (f32[s0, s1, 2, 4]) -> f32[s0, s1, 2, 1] loc(#loc2)
    %16 = dsx.reshape %15 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2] loc(#loc2)
    %17 = dsx.sigmoid %16 : f32[s0, s1, 2] loc(#loc2)
    %18 = dsx.constant {value = 0.5} : f32[] loc(#loc2)
    %19 = dsx.mul %10, %18 : (f32[s0, s1, 2, 4], f32[]) -> f32[s0, s1, 2, 4] loc(#loc2)
    %20 = dsx.reshape %14 : (f32[s0, s1, 2]) -> f32[s0, s1, 2, 1] loc(#loc2)
    %21 = dsx.constant {value = 0.0} : f32[s0, 2, 4, 4] loc(#loc2)
    %22 = dsx.reshape %17 : (f32[s0, s1, 2]) -> f32[s0, s1, 2, 1] loc(#loc2)
    %23, %24, %25 = dsx.scan %19, %10, %10, %20, %21, %22 {chunk = 64} : (f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 1], f32[s0, 2, 4, 4], f32[s0, s1, 2, 1]) -> f32[s0, s1, 2, 4], f32[s0, 2, 4, 4], f32[s0, floordiv(s1 + 63, 64), 2, 4, 4] loc(#loc2)
    %26 = dsx.reduce %23 {kind = "sum", dims = array<i64: 0, 1, 2, 3>} : (f32[s0, s1, 2, 4]) -> f32[1, 1, 1, 1] loc(#loc2)
    %27 = dsx.reshape %26 : (f32[1, 1, 1, 1]) -> f32[] loc(#loc2)
    dsx.output %27 {index = 0} : f32[]
    %28 = dsx.cotangent {index = 0} : f32[]
    %29 = dsx.broadcast %28 : (f32[]) -> f32[s0, s1, 2, 4] loc(#loc3)
    %30 = dsx.constant {value = 0.0} : f32[s0, 2, 4, 4] loc(#loc3)
    %31, %32, %33, %34, %35, %36 = dsx.scan_grad %29, %30, %19, %10, %10, %20, %25, %22 {chunk = 64} : (f32[s0, s1, 2, 4], f32[s0, 2, 4, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 1], f32[s0, floordiv(s1 + 63, 64), 2, 4, 4], f32[s0, s1, 2, 1]) -> f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 4], f32[s0, s1, 2, 1], f32[s0, 2, 4, 4], f32[s0, s1, 2, 1] loc(#loc3)
    %37 = dsx.add %32, %33 : f32[s0, s1, 2, 4] loc(#loc3)
    %38 = dsx.reshape %36 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2] loc(#loc3)
    %39 = dsx.reshape %34 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2] loc(#loc3)
    %40 = dsx.constant {value = 0.5} : f32[] loc(#loc3)
    %41 = dsx.mul %31, %40 : (f32[s0, s1, 2, 4], f32[]) -> f32[s0, s1, 2, 4] loc(#loc3)
    %42 = dsx.add %37, %41 : f32[s0, s1, 2, 4] loc(#loc3)
    %43 = dsx.constant {value = 1.0} : f32[] loc(#loc3)
    %44 = dsx.sub %43, %17 : (f32[], f32[s0, s1, 2]) -> f32[s0, s1, 2] loc(#loc3)
    %45 = dsx.mul %38, %44 : f32[s0, s1, 2] loc(#loc3)
    %46 = dsx.mul %45, %17 : f32[s0, s1, 2] loc(#loc3)
    %47 = dsx.reshape %46 : (f32[s0, s1, 2]) -> f32[s0, s1, 2, 1] loc(#loc3)
    %48 = dsx.broadcast %47 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2, 4] loc(#loc3)
    %49 = dsx.add %42, %48 : f32[s0, s1, 2, 4] loc(#loc3)
    %50 = dsx.neg %39 : f32[s0, s1, 2] loc(#loc3)
    %51 = dsx.mul %50, %13 : f32[s0, s1, 2] loc(#loc3)
    %52 = dsx.reshape %51 : (f32[s0, s1, 2]) -> f32[s0, s1, 2, 1] loc(#loc3)
    %53 = dsx.broadcast %52 : (f32[s0, s1, 2, 1]) -> f32[s0, s1, 2, 4] loc(#loc3)
    %54 = dsx.add %49, %53 : f32[s0, s1, 2, 4] loc(#loc3)
    %55 = dsx.reshape %54 : (f32[s0, s1, 2, 4]) -> f32[s0, s1, 8] loc(#loc4)
    %56 = dsx.reached %55, %55 : f32[s0, s1, 8] loc(#loc4)
    %57, %58 = dsx.aten %56, %7, %8 {op = "users::gate_grad", args = [#dsx.operand<0>, #dsx.operand<1>, #dsx.operand<2>]} : (f32[s0, s1, 8], f32[s0, s1, 8], f32[8]) -> f32[s0, s1, 8], f32[8] loc(#loc4)
    %59 = dsx.reached %57, %55 : f32[s0, s1, 8] loc(#loc4)
    %60 = dsx.reached %58, %55 : (f32[8], f32[s0, s1, 8]) -> f32[8] loc(#loc4)
    %61 = dsx.reshape %59 : (f32[s0, s1, 8]) -> f32[s0*s1, 8] loc(#loc5)
    %62 = dsx.matmul %61, %3 : (f32[s0*s1, 8], f32[8, 8]) -> f32[s0*s1, 8] loc(#loc5)
    %63 = dsx.reshape %62 : (f32[s0*s1, 8]) -> f32[s0, s1, 8] loc(#loc5)
    %64, %65 = dsx.causal_conv_grad %63, %0, %1 : (f32[s0, s1, 8], f32[s0, s1, 8], f32[8, 4]) -> f32[s0, s1, 8], f32[8, 4] loc(#loc4)
    dsx.gradient @taps %65 : f32[8, 4]
    dsx.gradient @scale %60 : f32[8]
  }
}
#loc0 = loc("model.py":13:0)
#loc1 = loc("base"("model.py":13:0))
#loc2 = loc("model.py":14:0)
#loc3 = loc("grad"(#loc2))
#loc4 = loc("grad"(#loc0))
#loc5 = loc("grad"(#loc1))
