module attributes {dsx.format = 1 : i64} {
  dsx.parameter @hidden.weight : f32[256, 64]
  dsx.parameter @head.weight : f32[16, 256]
  dsx.func @step {
    %0 = dsx.input {index = 0, name = "x"} : f32[s0, 64]
    %1 = dsx.input {index = 1, name = "labels"} : i64[s0]
    %2 = dsx.weight @hidden.weight : f32[256, 64]
    %3 = dsx.transpose %2 {permutation = array<i64: 1, 0>} : (f32[256, 64]) -> f32[64, 256] loc(#loc0)
    %4 = dsx.matmul %0, %3 : (f32[s0, 64], f32[64, 256]) -> f32[s0, 256] loc(#loc0)
    %5 = dsx.tanh %4 : f32[s0, 256] loc(#loc1)
    %6 = dsx.weight @head.weight : f32[16, 256]
    %7 = dsx.transpose %6 {permutation = array<i64: 1, 0>} : (f32[16, 256]) -> f32[256, 16] loc(#loc2)
    %8 = dsx.matmul %5, %7 : (f32[s0, 256], f32[256, 16]) -> f32[s0, 16] loc(#loc2)
    %9, %10 = dsx.cross_entropy %8, %1 {ignore = -100} : (f32[s0, 16], i64[s0]) -> f32[s0], f32[s0] loc(#loc3)
    %11 = dsx.constant {value = -100} : i64[] loc(#loc3)
    %12 = dsx.ne %1, %11 : (i64[s0], i64[]) -> i1[s0] loc(#loc3)
    %13 = dsx.cast %12 : (i1[s0]) -> f32[s0] loc(#loc3)
    %14 = dsx.reduce %9 {kind = "sum", dims = array<i64: 0>} : (f32[s0]) -> f32[1] loc(#loc3)
    %15 = dsx.reshape %14 : (f32[1]) -> f32[] loc(#loc3)
    %16 = dsx.reduce %13 {kind = "sum", dims = array<i64: 0>} : (f32[s0]) -> f32[1] loc(#loc3)
    %17 = dsx.reshape %16 : (f32[1]) -> f32[] loc(#loc3)
    %18 = dsx.div %15, %17 : f32[] loc(#loc3)
    dsx.output %18 {index = 0} : f32[]
    %19 = dsx.cotangent {index = 0} : f32[]
    %20 = dsx.div %19, %17 : f32[] loc(#loc4)
    %21 = dsx.broadcast %20 : (f32[]) -> f32[s0] loc(#loc4)
    %22 = dsx.cross_entropy_grad %21, %10, %8, %1 {ignore = -100} : (f32[s0], f32[s0], f32[s0, 16], i64[s0]) -> f32[s0, 16] loc(#loc4)
    %23 = dsx.transpose %22 {permutation = array<i64: 1, 0>} : (f32[s0, 16]) -> f32[16, s0] loc(#loc5)
    %24 = dsx.matmul %23, %5 : (f32[16, s0], f32[s0, 256]) -> f32[16, 256] loc(#loc5)
    %25 = dsx.matmul %22, %6 : (f32[s0, 16], f32[16, 256]) -> f32[s0, 256] loc(#loc5)
    %26 = dsx.mul %5, %5 : f32[s0, 256] loc(#loc6)
    %27 = dsx.constant {value = 1.0} : f32[] loc(#loc6)
    %28 = dsx.sub %27, %26 : (f32[], f32[s0, 256]) -> f32[s0, 256] loc(#loc6)
    %29 = dsx.mul %25, %28 : f32[s0, 256] loc(#loc6)
    %30 = dsx.transpose %29 {permutation = array<i64: 1, 0>} : (f32[s0, 256]) -> f32[256, s0] loc(#loc7)
    %31 = dsx.matmul %30, %0 : (f32[256, s0], f32[s0, 64]) -> f32[256, 64] loc(#loc7)
    dsx.gradient @hidden.weight %31 : f32[256, 64]
    dsx.gradient @head.weight %24 : f32[16, 256]
  }
}
#loc0 = loc("hidden"("model.py":16:0))
#loc1 = loc("model.py":16:0)
#loc2 = loc("head"("model.py":16:0))
#loc3 = loc("model.py":17:0)
#loc4 = loc("grad"(#loc3))
#loc5 = loc("grad"(#loc2))
#loc6 = loc("grad"(#loc1))
#loc7 = loc("grad"(#loc0))
