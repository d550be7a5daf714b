module attributes {dsx.format = 1 : i64} {
  dsx.parameter @first.weight : f32[256, 64]
  dsx.parameter @second.weight : f32[64, 256]
  dsx.parameter @third.weight : f32[256, 64]
  dsx.parameter @head.weight : f32[16, 256]
  dsx.func @step {
    %0 = dsx.input {index = 0, name = "x"} : f32[s0, 64]
    %1 = dsx.input {index = 1, name = "labels"} : i64[s0]
    %2 = dsx.weight @first.weight : f32[256, 64]
    %3 = dsx.transpose %2 {permutation = array<i64: 1, 0>} : (f32[256, 64]) -> f32[64, 256] loc(#loc0)
    %4 = dsx.matmul %0, %3 : (f32[s0, 64], f32[64, 256]) -> f32[s0, 256] loc(#loc0)
    %5 = dsx.tanh %4 : f32[s0, 256] loc(#loc1)
    %6 = dsx.weight @second.weight : f32[64, 256]
    %7 = dsx.transpose %6 {permutation = array<i64: 1, 0>} : (f32[64, 256]) -> f32[256, 64] loc(#loc2)
    %8 = dsx.matmul %5, %7 : (f32[s0, 256], f32[256, 64]) -> f32[s0, 64] loc(#loc2)
    %9 = dsx.tanh %8 : f32[s0, 64] loc(#loc1)
    %10 = dsx.weight @third.weight : f32[256, 64]
    %11 = dsx.transpose %10 {permutation = array<i64: 1, 0>} : (f32[256, 64]) -> f32[64, 256] loc(#loc3)
    %12 = dsx.matmul %9, %11 : (f32[s0, 64], f32[64, 256]) -> f32[s0, 256] loc(#loc3)
    %13 = dsx.tanh %12 : f32[s0, 256] loc(#loc1)
    %14 = dsx.weight @head.weight : f32[16, 256]
    %15 = dsx.transpose %14 {permutation = array<i64: 1, 0>} : (f32[16, 256]) -> f32[256, 16] loc(#loc4)
    %16 = dsx.matmul %13, %15 : (f32[s0, 256], f32[256, 16]) -> f32[s0, 16] loc(#loc4)
    %17, %18 = dsx.cross_entropy %16, %1 {ignore = -100} : (f32[s0, 16], i64[s0]) -> f32[s0], f32[s0] loc(#loc5)
    %19 = dsx.constant {value = -100} : i64[] loc(#loc5)
    %20 = dsx.ne %1, %19 : (i64[s0], i64[]) -> i1[s0] loc(#loc5)
    %21 = dsx.cast %20 : (i1[s0]) -> f32[s0] loc(#loc5)
    %22 = dsx.reduce %17 {kind = "sum", dims = array<i64: 0>} : (f32[s0]) -> f32[1] loc(#loc5)
    %23 = dsx.reshape %22 : (f32[1]) -> f32[] loc(#loc5)
    %24 = dsx.reduce %21 {kind = "sum", dims = array<i64: 0>} : (f32[s0]) -> f32[1] loc(#loc5)
    %25 = dsx.reshape %24 : (f32[1]) -> f32[] loc(#loc5)
    %26 = dsx.div %23, %25 : f32[] loc(#loc5)
    dsx.output %26 {index = 0} : f32[]
    %27 = dsx.cotangent {index = 0} : f32[]
    %28 = dsx.div %27, %25 : f32[] loc(#loc6)
    %29 = dsx.broadcast %28 : (f32[]) -> f32[s0] loc(#loc6)
    %30 = dsx.cross_entropy_grad %29, %18, %16, %1 {ignore = -100} : (f32[s0], f32[s0], f32[s0, 16], i64[s0]) -> f32[s0, 16] loc(#loc6)
    %31 = dsx.transpose %30 {permutation = array<i64: 1, 0>} : (f32[s0, 16]) -> f32[16, s0] loc(#loc7)
    %32 = dsx.matmul %31, %13 : (f32[16, s0], f32[s0, 256]) -> f32[16, 256] loc(#loc7)
    %33 = dsx.matmul %30, %14 : (f32[s0, 16], f32[16, 256]) -> f32[s0, 256] loc(#loc7)
    %34 = dsx.mul %13, %13 : f32[s0, 256] loc(#loc8)
    %35 = dsx.constant {value = 1.0} : f32[] loc(#loc8)
    %36 = dsx.sub %35, %34 : (f32[], f32[s0, 256]) -> f32[s0, 256] loc(#loc8)
    %37 = dsx.mul %33, %36 : f32[s0, 256] loc(#loc8)
    %38 = dsx.transpose %37 {permutation = array<i64: 1, 0>} : (f32[s0, 256]) -> f32[256, s0] loc(#loc9)
    %39 = dsx.matmul %38, %9 : (f32[256, s0], f32[s0, 64]) -> f32[256, 64] loc(#loc9)
    %40 = dsx.matmul %37, %10 : (f32[s0, 256], f32[256, 64]) -> f32[s0, 64] loc(#loc9)
    %41 = dsx.mul %9, %9 : f32[s0, 64] loc(#loc8)
    %42 = dsx.constant {value = 1.0} : f32[] loc(#loc8)
    %43 = dsx.sub %42, %41 : (f32[], f32[s0, 64]) -> f32[s0, 64] loc(#loc8)
    %44 = dsx.mul %40, %43 : f32[s0, 64] loc(#loc8)
    %45 = dsx.transpose %44 {permutation = array<i64: 1, 0>} : (f32[s0, 64]) -> f32[64, s0] loc(#loc10)
    %46 = dsx.matmul %45, %5 : (f32[64, s0], f32[s0, 256]) -> f32[64, 256] loc(#loc10)
    %47 = dsx.matmul %44, %6 : (f32[s0, 64], f32[64, 256]) -> f32[s0, 256] loc(#loc10)
    %48 = dsx.mul %5, %5 : f32[s0, 256] loc(#loc8)
    %49 = dsx.constant {value = 1.0} : f32[] loc(#loc8)
    %50 = dsx.sub %49, %48 : (f32[], f32[s0, 256]) -> f32[s0, 256] loc(#loc8)
    %51 = dsx.mul %47, %50 : f32[s0, 256] loc(#loc8)
    %52 = dsx.transpose %51 {permutation = array<i64: 1, 0>} : (f32[s0, 256]) -> f32[256, s0] loc(#loc11)
    %53 = dsx.matmul %52, %0 : (f32[256, s0], f32[s0, 64]) -> f32[256, 64] loc(#loc11)
    dsx.gradient @first.weight %53 : f32[256, 64]
    dsx.gradient @second.weight %46 : f32[64, 256]
    dsx.gradient @third.weight %39 : f32[256, 64]
    dsx.gradient @head.weight %32 : f32[16, 256]
  }
}
#loc0 = loc("first"("model.py":19:0))
#loc1 = loc("model.py":19:0)
#loc2 = loc("second"("model.py":19:0))
#loc3 = loc("third"("model.py":19:0))
#loc4 = loc("head"("model.py":20:0))
#loc5 = loc("model.py":20:0)
#loc6 = loc("grad"(#loc5))
#loc7 = loc("grad"(#loc4))
#loc8 = loc("grad"(#loc1))
#loc9 = loc("grad"(#loc3))
#loc10 = loc("grad"(#loc2))
#loc11 = loc("grad"(#loc0))
