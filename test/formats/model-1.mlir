module attributes {dsx.format = 1 : i64} {
  dsx.parameter @model.embed_tokens.weight : f32[61, 16]
  dsx.parameter @model.layers.0.self_attn.q_proj.weight : f32[16, 16]
  dsx.parameter @model.layers.0.self_attn.k_proj.weight : f32[8, 16]
  dsx.parameter @model.layers.0.self_attn.v_proj.weight : f32[8, 16]
  dsx.parameter @model.layers.0.self_attn.o_proj.weight : f32[16, 16]
  dsx.parameter @model.layers.0.mlp.gate_proj.weight : f32[24, 16]
  dsx.parameter @model.layers.0.mlp.up_proj.weight : f32[24, 16]
  dsx.parameter @model.layers.0.mlp.down_proj.weight : f32[16, 24]
  dsx.parameter @model.layers.0.input_layernorm.weight : f32[16]
  dsx.parameter @model.layers.0.post_attention_layernorm.weight : f32[16]
  dsx.parameter @model.layers.1.self_attn.q_proj.weight : f32[16, 16]
  dsx.parameter @model.layers.1.self_attn.k_proj.weight : f32[8, 16]
  dsx.parameter @model.layers.1.self_attn.v_proj.weight : f32[8, 16]
  dsx.parameter @model.layers.1.self_attn.o_proj.weight : f32[16, 16]
  dsx.parameter @model.layers.1.mlp.gate_proj.weight : f32[24, 16]
  dsx.parameter @model.layers.1.mlp.up_proj.weight : f32[24, 16]
  dsx.parameter @model.layers.1.mlp.down_proj.weight : f32[16, 24]
  dsx.parameter @model.layers.1.input_layernorm.weight : f32[16]
  dsx.parameter @model.layers.1.post_attention_layernorm.weight : f32[16]
  dsx.parameter @model.norm.weight : f32[16]
  dsx.parameter @lm_head.weight : f32[61, 16]
  dsx.func private @LlamaDecoderLayer {
    %0 = dsx.input {index = 0} : f32[s0, s1, 16]
    %1 = dsx.input {index = 1} : f32[16]
    %2 = dsx.input {index = 2} : f32[16, 16]
    %3 = dsx.input {index = 3} : f32[8, 16]
    %4 = dsx.input {index = 4} : f32[8, 16]
    %5 = dsx.input {index = 5} : f32[1, s1, 4]
    %6 = dsx.input {index = 6} : f32[1, s1, 4]
    %7 = dsx.input {index = 7} : i1[s0, 1, s1, s1]
    %8 = dsx.input {index = 8} : f32[16, 16]
    %9 = dsx.input {index = 9} : f32[16]
    %10 = dsx.input {index = 10} : f32[24, 16]
    %11 = dsx.input {index = 11} : f32[24, 16]
    %12 = dsx.input {index = 12} : f32[16, 24]
    %13 = dsx.mul %0, %0 : f32[s0, s1, 16] loc(#loc0)
    %14 = dsx.reduce %13 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc0)
    %15 = dsx.constant {value = 16.0} : f32[] loc(#loc0)
    %16 = dsx.div %14, %15 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc0)
    %17 = dsx.constant {value = 1.0e-06} : f32[] loc(#loc1)
    %18 = dsx.add %16, %17 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc1)
    %19 = dsx.rsqrt %18 : f32[s0, s1, 1] loc(#loc1)
    %20 = dsx.mul %0, %19 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc1)
    %21 = dsx.mul %1, %20 : (f32[16], f32[s0, s1, 16]) -> f32[s0, s1, 16] loc(#loc2)
    %22 = dsx.transpose %2 {permutation = array<i64: 1, 0>} : f32[16, 16] loc(#loc3)
    %23 = dsx.reshape %21 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc3)
    %24 = dsx.matmul %23, %22 : (f32[s0*s1, 16], f32[16, 16]) -> f32[s0*s1, 16] loc(#loc3)
    %25 = dsx.reshape %24 : (f32[s0*s1, 16]) -> f32[s0, s1, 4, 4] loc(#loc4)
    %26 = dsx.transpose %25 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, s1, 4, 4]) -> f32[s0, 4, s1, 4] loc(#loc4)
    %27 = dsx.transpose %3 {permutation = array<i64: 1, 0>} : (f32[8, 16]) -> f32[16, 8] loc(#loc5)
    %28 = dsx.reshape %21 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc5)
    %29 = dsx.matmul %28, %27 : (f32[s0*s1, 16], f32[16, 8]) -> f32[s0*s1, 8] loc(#loc5)
    %30 = dsx.reshape %29 : (f32[s0*s1, 8]) -> f32[s0, s1, 2, 4] loc(#loc6)
    %31 = dsx.transpose %30 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, s1, 2, 4]) -> f32[s0, 2, s1, 4] loc(#loc6)
    %32 = dsx.transpose %4 {permutation = array<i64: 1, 0>} : (f32[8, 16]) -> f32[16, 8] loc(#loc7)
    %33 = dsx.reshape %21 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc7)
    %34 = dsx.matmul %33, %32 : (f32[s0*s1, 16], f32[16, 8]) -> f32[s0*s1, 8] loc(#loc7)
    %35 = dsx.reshape %34 : (f32[s0*s1, 8]) -> f32[s0, s1, 2, 4] loc(#loc8)
    %36 = dsx.transpose %35 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, s1, 2, 4]) -> f32[s0, 2, s1, 4] loc(#loc8)
    %37 = dsx.reshape %5 : (f32[1, s1, 4]) -> f32[1, 1, s1, 4] loc(#loc9)
    %38 = dsx.reshape %6 : (f32[1, s1, 4]) -> f32[1, 1, s1, 4] loc(#loc10)
    %39 = dsx.mul %26, %37 : (f32[s0, 4, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc11)
    %40 = dsx.slice %26 {dim = 3, start = #dsx.size<0>} : (f32[s0, 4, s1, 4]) -> f32[s0, 4, s1, 2] loc(#loc12)
    %41 = dsx.slice %26 {dim = 3, start = #dsx.size<2>} : (f32[s0, 4, s1, 4]) -> f32[s0, 4, s1, 2] loc(#loc13)
    %42 = dsx.neg %41 : f32[s0, 4, s1, 2] loc(#loc14)
    %43 = dsx.concat %42, %40 {dim = 3} : (f32[s0, 4, s1, 2], f32[s0, 4, s1, 2]) -> f32[s0, 4, s1, 4] loc(#loc14)
    %44 = dsx.mul %43, %38 : (f32[s0, 4, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc11)
    %45 = dsx.add %39, %44 : f32[s0, 4, s1, 4] loc(#loc11)
    %46 = dsx.mul %31, %37 : (f32[s0, 2, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc15)
    %47 = dsx.slice %31 {dim = 3, start = #dsx.size<0>} : (f32[s0, 2, s1, 4]) -> f32[s0, 2, s1, 2] loc(#loc12)
    %48 = dsx.slice %31 {dim = 3, start = #dsx.size<2>} : (f32[s0, 2, s1, 4]) -> f32[s0, 2, s1, 2] loc(#loc13)
    %49 = dsx.neg %48 : f32[s0, 2, s1, 2] loc(#loc14)
    %50 = dsx.concat %49, %47 {dim = 3} : (f32[s0, 2, s1, 2], f32[s0, 2, s1, 2]) -> f32[s0, 2, s1, 4] loc(#loc14)
    %51 = dsx.mul %50, %38 : (f32[s0, 2, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc15)
    %52 = dsx.add %46, %51 : f32[s0, 2, s1, 4] loc(#loc15)
    %53 = dsx.reshape %52 : (f32[s0, 2, s1, 4]) -> f32[s0, 2, 1, s1, 4] loc(#loc16)
    %54 = dsx.broadcast %53 : (f32[s0, 2, 1, s1, 4]) -> f32[s0, 2, 2, s1, 4] loc(#loc16)
    %55 = dsx.reshape %54 : (f32[s0, 2, 2, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc17)
    %56 = dsx.reshape %36 : (f32[s0, 2, s1, 4]) -> f32[s0, 2, 1, s1, 4] loc(#loc16)
    %57 = dsx.broadcast %56 : (f32[s0, 2, 1, s1, 4]) -> f32[s0, 2, 2, s1, 4] loc(#loc16)
    %58 = dsx.reshape %57 : (f32[s0, 2, 2, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc17)
    %59, %60 = dsx.attention %45, %55, %58, %7 {scale = 0.5} : (f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], i1[s0, 1, s1, s1]) -> f32[s0, 4, s1, 4], f32[s0, 4, s1] loc(#loc18)
    %61 = dsx.transpose %59 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, 4, s1, 4]) -> f32[s0, s1, 4, 4] loc(#loc19)
    %62 = dsx.transpose %8 {permutation = array<i64: 1, 0>} : f32[16, 16] loc(#loc20)
    %63 = dsx.reshape %61 : (f32[s0, s1, 4, 4]) -> f32[s0*s1, 16] loc(#loc20)
    %64 = dsx.matmul %63, %62 : (f32[s0*s1, 16], f32[16, 16]) -> f32[s0*s1, 16] loc(#loc20)
    %65 = dsx.reshape %64 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc20)
    %66 = dsx.add %0, %65 : f32[s0, s1, 16] loc(#loc21)
    %67 = dsx.mul %66, %66 : f32[s0, s1, 16] loc(#loc22)
    %68 = dsx.reduce %67 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc22)
    %69 = dsx.constant {value = 16.0} : f32[] loc(#loc22)
    %70 = dsx.div %68, %69 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc22)
    %71 = dsx.constant {value = 1.0e-06} : f32[] loc(#loc23)
    %72 = dsx.add %70, %71 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc23)
    %73 = dsx.rsqrt %72 : f32[s0, s1, 1] loc(#loc23)
    %74 = dsx.mul %66, %73 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc23)
    %75 = dsx.mul %9, %74 : (f32[16], f32[s0, s1, 16]) -> f32[s0, s1, 16] loc(#loc24)
    %76 = dsx.transpose %10 {permutation = array<i64: 1, 0>} : (f32[24, 16]) -> f32[16, 24] loc(#loc25)
    %77 = dsx.reshape %75 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc25)
    %78 = dsx.matmul %77, %76 : (f32[s0*s1, 16], f32[16, 24]) -> f32[s0*s1, 24] loc(#loc25)
    %79 = dsx.reshape %78 : (f32[s0*s1, 24]) -> f32[s0, s1, 24] loc(#loc25)
    %80 = dsx.sigmoid %79 : f32[s0, s1, 24] loc(#loc26)
    %81 = dsx.mul %79, %80 : f32[s0, s1, 24] loc(#loc26)
    %82 = dsx.transpose %11 {permutation = array<i64: 1, 0>} : (f32[24, 16]) -> f32[16, 24] loc(#loc27)
    %83 = dsx.reshape %75 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc27)
    %84 = dsx.matmul %83, %82 : (f32[s0*s1, 16], f32[16, 24]) -> f32[s0*s1, 24] loc(#loc27)
    %85 = dsx.reshape %84 : (f32[s0*s1, 24]) -> f32[s0, s1, 24] loc(#loc27)
    %86 = dsx.mul %81, %85 : f32[s0, s1, 24] loc(#loc28)
    %87 = dsx.transpose %12 {permutation = array<i64: 1, 0>} : (f32[16, 24]) -> f32[24, 16] loc(#loc29)
    %88 = dsx.reshape %86 : (f32[s0, s1, 24]) -> f32[s0*s1, 24] loc(#loc29)
    %89 = dsx.matmul %88, %87 : (f32[s0*s1, 24], f32[24, 16]) -> f32[s0*s1, 16] loc(#loc29)
    %90 = dsx.reshape %89 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc29)
    %91 = dsx.add %66, %90 : f32[s0, s1, 16] loc(#loc30)
    dsx.output %52 {index = 0} : f32[s0, 2, s1, 4]
    dsx.output %36 {index = 1} : f32[s0, 2, s1, 4]
    dsx.output %91 {index = 2} : f32[s0, s1, 16]
    %92 = dsx.cotangent {index = 2} : f32[s0, s1, 16]
    %93 = dsx.reshape %92 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc31)
    %94 = dsx.transpose %93 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 16]) -> f32[16, s0*s1] loc(#loc31)
    %95 = dsx.matmul %94, %88 : (f32[16, s0*s1], f32[s0*s1, 24]) -> f32[16, 24] loc(#loc31)
    %96 = dsx.matmul %93, %12 : (f32[s0*s1, 16], f32[16, 24]) -> f32[s0*s1, 24] loc(#loc31)
    %97 = dsx.reshape %96 : (f32[s0*s1, 24]) -> f32[s0, s1, 24] loc(#loc31)
    %98 = dsx.mul %97, %81 : f32[s0, s1, 24] loc(#loc32)
    %99 = dsx.mul %97, %85 : f32[s0, s1, 24] loc(#loc32)
    %100 = dsx.reshape %98 : (f32[s0, s1, 24]) -> f32[s0*s1, 24] loc(#loc33)
    %101 = dsx.transpose %100 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 24]) -> f32[24, s0*s1] loc(#loc33)
    %102 = dsx.matmul %101, %83 : (f32[24, s0*s1], f32[s0*s1, 16]) -> f32[24, 16] loc(#loc33)
    %103 = dsx.matmul %100, %11 : (f32[s0*s1, 24], f32[24, 16]) -> f32[s0*s1, 16] loc(#loc33)
    %104 = dsx.reshape %103 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc33)
    %105 = dsx.sigmoid %79 : f32[s0, s1, 24] loc(#loc34)
    %106 = dsx.mul %99, %105 : f32[s0, s1, 24] loc(#loc34)
    %107 = dsx.constant {value = 1.0} : f32[] loc(#loc34)
    %108 = dsx.sub %107, %105 : (f32[], f32[s0, s1, 24]) -> f32[s0, s1, 24] loc(#loc34)
    %109 = dsx.mul %79, %108 : f32[s0, s1, 24] loc(#loc34)
    %110 = dsx.constant {value = 1.0} : f32[] loc(#loc34)
    %111 = dsx.add %110, %109 : (f32[], f32[s0, s1, 24]) -> f32[s0, s1, 24] loc(#loc34)
    %112 = dsx.mul %106, %111 : f32[s0, s1, 24] loc(#loc34)
    %113 = dsx.reshape %112 : (f32[s0, s1, 24]) -> f32[s0*s1, 24] loc(#loc35)
    %114 = dsx.transpose %113 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 24]) -> f32[24, s0*s1] loc(#loc35)
    %115 = dsx.matmul %114, %77 : (f32[24, s0*s1], f32[s0*s1, 16]) -> f32[24, 16] loc(#loc35)
    %116 = dsx.matmul %113, %10 : (f32[s0*s1, 24], f32[24, 16]) -> f32[s0*s1, 16] loc(#loc35)
    %117 = dsx.reshape %116 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc35)
    %118 = dsx.add %104, %117 : f32[s0, s1, 16] loc(#loc35)
    %119 = dsx.mul %118, %9 : (f32[s0, s1, 16], f32[16]) -> f32[s0, s1, 16] loc(#loc36)
    %120 = dsx.mul %118, %74 : f32[s0, s1, 16] loc(#loc36)
    %121 = dsx.reduce %120 {kind = "sum", dims = array<i64: 0, 1>} : (f32[s0, s1, 16]) -> f32[1, 1, 16] loc(#loc36)
    %122 = dsx.reshape %121 : (f32[1, 1, 16]) -> f32[16] loc(#loc36)
    %123 = dsx.mul %119, %66 : f32[s0, s1, 16] loc(#loc37)
    %124 = dsx.mul %119, %73 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc37)
    %125 = dsx.reduce %123 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc37)
    %126 = dsx.add %92, %124 : f32[s0, s1, 16] loc(#loc37)
    %127 = dsx.mul %73, %73 : f32[s0, s1, 1] loc(#loc37)
    %128 = dsx.mul %127, %73 : f32[s0, s1, 1] loc(#loc37)
    %129 = dsx.constant {value = -0.5} : f32[] loc(#loc37)
    %130 = dsx.mul %125, %129 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc37)
    %131 = dsx.mul %130, %128 : f32[s0, s1, 1] loc(#loc37)
    %132 = dsx.constant {value = 16.0} : f32[] loc(#loc38)
    %133 = dsx.div %131, %132 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc38)
    %134 = dsx.broadcast %133 : (f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc38)
    %135 = dsx.constant {value = 2.0} : f32[] loc(#loc38)
    %136 = dsx.mul %66, %135 : (f32[s0, s1, 16], f32[]) -> f32[s0, s1, 16] loc(#loc38)
    %137 = dsx.mul %134, %136 : f32[s0, s1, 16] loc(#loc38)
    %138 = dsx.add %126, %137 : f32[s0, s1, 16] loc(#loc38)
    %139 = dsx.reshape %138 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc39)
    %140 = dsx.transpose %139 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 16]) -> f32[16, s0*s1] loc(#loc39)
    %141 = dsx.matmul %140, %63 : (f32[16, s0*s1], f32[s0*s1, 16]) -> f32[16, 16] loc(#loc39)
    %142 = dsx.matmul %139, %8 : (f32[s0*s1, 16], f32[16, 16]) -> f32[s0*s1, 16] loc(#loc39)
    %143 = dsx.reshape %142 : (f32[s0*s1, 16]) -> f32[s0, s1, 4, 4] loc(#loc41)
    %144 = dsx.transpose %143 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, s1, 4, 4]) -> f32[s0, 4, s1, 4] loc(#loc42)
    %145, %146, %147 = dsx.attention_grad %144, %59, %60, %45, %55, %58, %7 {scale = 0.5} : (f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], f32[s0, 4, s1], f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], i1[s0, 1, s1, s1]) -> f32[s0, 4, s1, 4], f32[s0, 4, s1, 4], f32[s0, 4, s1, 4] loc(#loc43)
    %148 = dsx.reshape %147 : (f32[s0, 4, s1, 4]) -> f32[s0, 2, 2, s1, 4] loc(#loc44)
    %149 = dsx.reduce %148 {kind = "sum", dims = array<i64: 2>} : (f32[s0, 2, 2, s1, 4]) -> f32[s0, 2, 1, s1, 4] loc(#loc45)
    %150 = dsx.reshape %149 : (f32[s0, 2, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc45)
    %151 = dsx.reshape %146 : (f32[s0, 4, s1, 4]) -> f32[s0, 2, 2, s1, 4] loc(#loc44)
    %152 = dsx.reduce %151 {kind = "sum", dims = array<i64: 2>} : (f32[s0, 2, 2, s1, 4]) -> f32[s0, 2, 1, s1, 4] loc(#loc45)
    %153 = dsx.reshape %152 : (f32[s0, 2, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc45)
    %154 = dsx.mul %153, %38 : (f32[s0, 2, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc46)
    %155 = dsx.slice %154 {dim = 3, start = #dsx.size<0>} : (f32[s0, 2, s1, 4]) -> f32[s0, 2, s1, 2] loc(#loc47)
    %156 = dsx.slice %154 {dim = 3, start = #dsx.size<2>} : (f32[s0, 2, s1, 4]) -> f32[s0, 2, s1, 2] loc(#loc47)
    %157 = dsx.neg %155 : f32[s0, 2, s1, 2] loc(#loc47)
    %158 = dsx.constant {value = 0.0} : f32[s0, 2, s1, 2] loc(#loc48)
    %159 = dsx.concat %158, %157 {dim = 3} : (f32[s0, 2, s1, 2], f32[s0, 2, s1, 2]) -> f32[s0, 2, s1, 4] loc(#loc48)
    %160 = dsx.constant {value = 0.0} : f32[s0, 2, s1, 2] loc(#loc49)
    %161 = dsx.concat %156, %160 {dim = 3} : (f32[s0, 2, s1, 2], f32[s0, 2, s1, 2]) -> f32[s0, 2, s1, 4] loc(#loc49)
    %162 = dsx.add %159, %161 : f32[s0, 2, s1, 4] loc(#loc49)
    %163 = dsx.mul %153, %37 : (f32[s0, 2, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 2, s1, 4] loc(#loc46)
    %164 = dsx.add %162, %163 : f32[s0, 2, s1, 4] loc(#loc46)
    %165 = dsx.mul %145, %38 : (f32[s0, 4, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc50)
    %166 = dsx.slice %165 {dim = 3, start = #dsx.size<0>} : (f32[s0, 4, s1, 4]) -> f32[s0, 4, s1, 2] loc(#loc47)
    %167 = dsx.slice %165 {dim = 3, start = #dsx.size<2>} : (f32[s0, 4, s1, 4]) -> f32[s0, 4, s1, 2] loc(#loc47)
    %168 = dsx.neg %166 : f32[s0, 4, s1, 2] loc(#loc47)
    %169 = dsx.constant {value = 0.0} : f32[s0, 4, s1, 2] loc(#loc48)
    %170 = dsx.concat %169, %168 {dim = 3} : (f32[s0, 4, s1, 2], f32[s0, 4, s1, 2]) -> f32[s0, 4, s1, 4] loc(#loc48)
    %171 = dsx.constant {value = 0.0} : f32[s0, 4, s1, 2] loc(#loc49)
    %172 = dsx.concat %167, %171 {dim = 3} : (f32[s0, 4, s1, 2], f32[s0, 4, s1, 2]) -> f32[s0, 4, s1, 4] loc(#loc49)
    %173 = dsx.add %170, %172 : f32[s0, 4, s1, 4] loc(#loc49)
    %174 = dsx.mul %145, %37 : (f32[s0, 4, s1, 4], f32[1, 1, s1, 4]) -> f32[s0, 4, s1, 4] loc(#loc50)
    %175 = dsx.add %173, %174 : f32[s0, 4, s1, 4] loc(#loc50)
    %176 = dsx.transpose %150 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, 2, s1, 4]) -> f32[s0, s1, 2, 4] loc(#loc51)
    %177 = dsx.reshape %176 : (f32[s0, s1, 2, 4]) -> f32[s0*s1, 8] loc(#loc52)
    %178 = dsx.transpose %177 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 8]) -> f32[8, s0*s1] loc(#loc52)
    %179 = dsx.matmul %178, %33 : (f32[8, s0*s1], f32[s0*s1, 16]) -> f32[8, 16] loc(#loc52)
    %180 = dsx.matmul %177, %4 : (f32[s0*s1, 8], f32[8, 16]) -> f32[s0*s1, 16] loc(#loc52)
    %181 = dsx.reshape %180 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc52)
    %182 = dsx.transpose %164 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, 2, s1, 4]) -> f32[s0, s1, 2, 4] loc(#loc53)
    %183 = dsx.reshape %182 : (f32[s0, s1, 2, 4]) -> f32[s0*s1, 8] loc(#loc54)
    %184 = dsx.transpose %183 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 8]) -> f32[8, s0*s1] loc(#loc54)
    %185 = dsx.matmul %184, %28 : (f32[8, s0*s1], f32[s0*s1, 16]) -> f32[8, 16] loc(#loc54)
    %186 = dsx.matmul %183, %3 : (f32[s0*s1, 8], f32[8, 16]) -> f32[s0*s1, 16] loc(#loc54)
    %187 = dsx.reshape %186 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc54)
    %188 = dsx.add %181, %187 : f32[s0, s1, 16] loc(#loc54)
    %189 = dsx.transpose %175 {permutation = array<i64: 0, 2, 1, 3>} : (f32[s0, 4, s1, 4]) -> f32[s0, s1, 4, 4] loc(#loc55)
    %190 = dsx.reshape %189 : (f32[s0, s1, 4, 4]) -> f32[s0*s1, 16] loc(#loc56)
    %191 = dsx.transpose %190 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 16]) -> f32[16, s0*s1] loc(#loc56)
    %192 = dsx.matmul %191, %23 : (f32[16, s0*s1], f32[s0*s1, 16]) -> f32[16, 16] loc(#loc56)
    %193 = dsx.matmul %190, %2 : (f32[s0*s1, 16], f32[16, 16]) -> f32[s0*s1, 16] loc(#loc56)
    %194 = dsx.reshape %193 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc56)
    %195 = dsx.add %188, %194 : f32[s0, s1, 16] loc(#loc56)
    %196 = dsx.mul %195, %1 : (f32[s0, s1, 16], f32[16]) -> f32[s0, s1, 16] loc(#loc57)
    %197 = dsx.mul %195, %20 : f32[s0, s1, 16] loc(#loc57)
    %198 = dsx.reduce %197 {kind = "sum", dims = array<i64: 0, 1>} : (f32[s0, s1, 16]) -> f32[1, 1, 16] loc(#loc57)
    %199 = dsx.reshape %198 : (f32[1, 1, 16]) -> f32[16] loc(#loc57)
    %200 = dsx.mul %196, %0 : f32[s0, s1, 16] loc(#loc58)
    %201 = dsx.mul %196, %19 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc58)
    %202 = dsx.reduce %200 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc58)
    %203 = dsx.add %138, %201 : f32[s0, s1, 16] loc(#loc58)
    %204 = dsx.mul %19, %19 : f32[s0, s1, 1] loc(#loc58)
    %205 = dsx.mul %204, %19 : f32[s0, s1, 1] loc(#loc58)
    %206 = dsx.constant {value = -0.5} : f32[] loc(#loc58)
    %207 = dsx.mul %202, %206 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc58)
    %208 = dsx.mul %207, %205 : f32[s0, s1, 1] loc(#loc58)
    %209 = dsx.constant {value = 16.0} : f32[] loc(#loc59)
    %210 = dsx.div %208, %209 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc59)
    %211 = dsx.broadcast %210 : (f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc59)
    %212 = dsx.constant {value = 2.0} : f32[] loc(#loc59)
    %213 = dsx.mul %0, %212 : (f32[s0, s1, 16], f32[]) -> f32[s0, s1, 16] loc(#loc59)
    %214 = dsx.mul %211, %213 : f32[s0, s1, 16] loc(#loc59)
    %215 = dsx.add %203, %214 : f32[s0, s1, 16] loc(#loc59)
    dsx.input_grad %215 {index = 0} : f32[s0, s1, 16]
    dsx.input_grad %199 {index = 1} : f32[16]
    dsx.input_grad %192 {index = 2} : f32[16, 16]
    dsx.input_grad %185 {index = 3} : f32[8, 16]
    dsx.input_grad %179 {index = 4} : f32[8, 16]
    dsx.input_grad %141 {index = 8} : f32[16, 16]
    dsx.input_grad %122 {index = 9} : f32[16]
    dsx.input_grad %115 {index = 10} : f32[24, 16]
    dsx.input_grad %102 {index = 11} : f32[24, 16]
    dsx.input_grad %95 {index = 12} : f32[16, 24]
  }
  dsx.func @step {
    %0 = dsx.input {index = 0, name = "input_ids"} : i64[s0, s1]
    %1 = dsx.input {index = 1, name = "labels"} : i64[s0, s1]
    %2 = dsx.input {index = 2, name = "attention_mask"} : i64[s0, s1]
    %3 = dsx.input {index = 3, name = "model.rotary_emb.inv_freq", shared} : f32[2]
    %4 = dsx.weight @model.embed_tokens.weight : f32[61, 16]
    %5 = dsx.embedding %4, %0 : (f32[61, 16], i64[s0, s1]) -> f32[s0, s1, 16] loc(#loc60)
    %6 = dsx.cast %2 : (i64[s0, s1]) -> i1[s0, s1] loc(#loc61)
    %7 = dsx.iota {dim = 3} : i64[1, 1, 1, s1] loc(#loc62)
    %8 = dsx.iota {dim = 2} : i64[1, 1, s1, 1] loc(#loc62)
    %9 = dsx.le %7, %8 : (i64[1, 1, 1, s1], i64[1, 1, s1, 1]) -> i1[1, 1, s1, s1] loc(#loc62)
    %10 = dsx.reshape %6 : (i1[s0, s1]) -> i1[s0, 1, 1, s1] loc(#loc63)
    %11 = dsx.and %9, %10 : (i1[1, 1, s1, s1], i1[s0, 1, 1, s1]) -> i1[s0, 1, s1, s1] loc(#loc64)
    %12 = dsx.iota {dim = 1} : i64[1, s1, 1] loc(#loc65)
    %13 = dsx.cast %12 : (i64[1, s1, 1]) -> f32[1, s1, 1] loc(#loc65)
    %14 = dsx.mul %13, %3 : (f32[1, s1, 1], f32[2]) -> f32[1, s1, 2] loc(#loc65)
    %15 = dsx.concat %14, %14 {dim = 2} : (f32[1, s1, 2], f32[1, s1, 2]) -> f32[1, s1, 4] loc(#loc66)
    %16 = dsx.cos %15 : f32[1, s1, 4] loc(#loc67)
    %17 = dsx.sin %15 : f32[1, s1, 4] loc(#loc68)
    %18 = dsx.weight @model.layers.0.input_layernorm.weight : f32[16]
    %19 = dsx.weight @model.layers.0.self_attn.q_proj.weight : f32[16, 16]
    %20 = dsx.weight @model.layers.0.self_attn.k_proj.weight : f32[8, 16]
    %21 = dsx.weight @model.layers.0.self_attn.v_proj.weight : f32[8, 16]
    %22 = dsx.weight @model.layers.0.self_attn.o_proj.weight : f32[16, 16]
    %23 = dsx.weight @model.layers.0.post_attention_layernorm.weight : f32[16]
    %24 = dsx.weight @model.layers.0.mlp.gate_proj.weight : f32[24, 16]
    %25 = dsx.weight @model.layers.0.mlp.up_proj.weight : f32[24, 16]
    %26 = dsx.weight @model.layers.0.mlp.down_proj.weight : f32[16, 24]
    %27, %28, %29, %30 = dsx.call @LlamaDecoderLayer %5, %18, %19, %20, %21, %16, %17, %11, %22, %23, %24, %25, %26 {path = "model.layers.0"} : (f32[s0, s1, 16], f32[16], f32[16, 16], f32[8, 16], f32[8, 16], f32[1, s1, 4], f32[1, s1, 4], i1[s0, 1, s1, s1], f32[16, 16], f32[16], f32[24, 16], f32[24, 16], f32[16, 24]) -> call, f32[s0, 2, s1, 4], f32[s0, 2, s1, 4], f32[s0, s1, 16] loc(#loc69)
    %31 = dsx.weight @model.layers.1.input_layernorm.weight : f32[16]
    %32 = dsx.weight @model.layers.1.self_attn.q_proj.weight : f32[16, 16]
    %33 = dsx.weight @model.layers.1.self_attn.k_proj.weight : f32[8, 16]
    %34 = dsx.weight @model.layers.1.self_attn.v_proj.weight : f32[8, 16]
    %35 = dsx.weight @model.layers.1.self_attn.o_proj.weight : f32[16, 16]
    %36 = dsx.weight @model.layers.1.post_attention_layernorm.weight : f32[16]
    %37 = dsx.weight @model.layers.1.mlp.gate_proj.weight : f32[24, 16]
    %38 = dsx.weight @model.layers.1.mlp.up_proj.weight : f32[24, 16]
    %39 = dsx.weight @model.layers.1.mlp.down_proj.weight : f32[16, 24]
    %40, %41, %42, %43 = dsx.call @LlamaDecoderLayer %30, %31, %32, %33, %34, %16, %17, %11, %35, %36, %37, %38, %39 {path = "model.layers.1"} : (f32[s0, s1, 16], f32[16], f32[16, 16], f32[8, 16], f32[8, 16], f32[1, s1, 4], f32[1, s1, 4], i1[s0, 1, s1, s1], f32[16, 16], f32[16], f32[24, 16], f32[24, 16], f32[16, 24]) -> call, f32[s0, 2, s1, 4], f32[s0, 2, s1, 4], f32[s0, s1, 16] loc(#loc70)
    %44 = dsx.mul %43, %43 : f32[s0, s1, 16] loc(#loc71)
    %45 = dsx.reduce %44 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc71)
    %46 = dsx.constant {value = 16.0} : f32[] loc(#loc71)
    %47 = dsx.div %45, %46 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc71)
    %48 = dsx.constant {value = 1.0e-06} : f32[] loc(#loc72)
    %49 = dsx.add %47, %48 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc72)
    %50 = dsx.rsqrt %49 : f32[s0, s1, 1] loc(#loc72)
    %51 = dsx.mul %43, %50 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc72)
    %52 = dsx.weight @model.norm.weight : f32[16]
    %53 = dsx.mul %52, %51 : (f32[16], f32[s0, s1, 16]) -> f32[s0, s1, 16] loc(#loc73)
    %54 = dsx.weight @lm_head.weight : f32[61, 16]
    %55 = dsx.transpose %54 {permutation = array<i64: 1, 0>} : (f32[61, 16]) -> f32[16, 61] loc(#loc74)
    %56 = dsx.reshape %53 : (f32[s0, s1, 16]) -> f32[s0*s1, 16] loc(#loc74)
    %57 = dsx.matmul %56, %55 : (f32[s0*s1, 16], f32[16, 61]) -> f32[s0*s1, 61] loc(#loc74)
    %58 = dsx.reshape %57 : (f32[s0*s1, 61]) -> f32[s0, s1, 61] loc(#loc74)
    %59 = dsx.constant {value = -100} : i64[s0, 1] loc(#loc75)
    %60 = dsx.concat %1, %59 {dim = 1} : (i64[s0, s1], i64[s0, 1]) -> i64[s0, s1 + 1] loc(#loc75)
    %61 = dsx.slice %60 {dim = 1, start = #dsx.size<1>} : (i64[s0, s1 + 1]) -> i64[s0, s1] loc(#loc76)
    %62 = dsx.reshape %61 : (i64[s0, s1]) -> i64[s0*s1] loc(#loc77)
    %63, %64 = dsx.cross_entropy %57, %62 {ignore = -100} : (f32[s0*s1, 61], i64[s0*s1]) -> f32[s0*s1], f32[s0*s1] loc(#loc77)
    %65 = dsx.constant {value = -100} : i64[] loc(#loc77)
    %66 = dsx.ne %62, %65 : (i64[s0*s1], i64[]) -> i1[s0*s1] loc(#loc77)
    %67 = dsx.cast %66 : (i1[s0*s1]) -> f32[s0*s1] loc(#loc77)
    %68 = dsx.reduce %63 {kind = "sum", dims = array<i64: 0>} : (f32[s0*s1]) -> f32[1] loc(#loc77)
    %69 = dsx.reshape %68 : (f32[1]) -> f32[] loc(#loc77)
    %70 = dsx.reduce %67 {kind = "sum", dims = array<i64: 0>} : (f32[s0*s1]) -> f32[1] loc(#loc77)
    %71 = dsx.reshape %70 : (f32[1]) -> f32[] loc(#loc77)
    %72 = dsx.div %69, %71 : f32[] loc(#loc77)
    dsx.output %72 {index = 0, name = "loss"} : f32[]
    dsx.output %58 {index = 1, name = "logits"} : f32[s0, s1, 61]
    %73 = dsx.cotangent {index = 0} : f32[]
    %74 = dsx.cotangent {index = 1} : f32[s0, s1, 61]
    %75 = dsx.reshape %61 : (i64[s0, s1]) -> i64[s0*s1] loc(#loc78)
    %76 = dsx.div %73, %71 : f32[] loc(#loc78)
    %77 = dsx.broadcast %76 : (f32[]) -> f32[s0*s1] loc(#loc78)
    %78 = dsx.cross_entropy_grad %77, %64, %57, %75 {ignore = -100} : (f32[s0*s1], f32[s0*s1], f32[s0*s1, 61], i64[s0*s1]) -> f32[s0*s1, 61] loc(#loc78)
    %79 = dsx.reshape %78 : (f32[s0*s1, 61]) -> f32[s0, s1, 61] loc(#loc80)
    %80 = dsx.add %74, %79 : f32[s0, s1, 61] loc(#loc80)
    %81 = dsx.reshape %80 : (f32[s0, s1, 61]) -> f32[s0*s1, 61] loc(#loc81)
    %82 = dsx.transpose %81 {permutation = array<i64: 1, 0>} : (f32[s0*s1, 61]) -> f32[61, s0*s1] loc(#loc81)
    %83 = dsx.matmul %82, %56 : (f32[61, s0*s1], f32[s0*s1, 16]) -> f32[61, 16] loc(#loc81)
    %84 = dsx.matmul %81, %54 : (f32[s0*s1, 61], f32[61, 16]) -> f32[s0*s1, 16] loc(#loc81)
    %85 = dsx.reshape %84 : (f32[s0*s1, 16]) -> f32[s0, s1, 16] loc(#loc81)
    %86 = dsx.mul %85, %52 : (f32[s0, s1, 16], f32[16]) -> f32[s0, s1, 16] loc(#loc82)
    %87 = dsx.mul %85, %51 : f32[s0, s1, 16] loc(#loc82)
    %88 = dsx.reduce %87 {kind = "sum", dims = array<i64: 0, 1>} : (f32[s0, s1, 16]) -> f32[1, 1, 16] loc(#loc82)
    %89 = dsx.reshape %88 : (f32[1, 1, 16]) -> f32[16] loc(#loc82)
    %90 = dsx.mul %86, %43 : f32[s0, s1, 16] loc(#loc83)
    %91 = dsx.mul %86, %50 : (f32[s0, s1, 16], f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc83)
    %92 = dsx.reduce %90 {kind = "sum", dims = array<i64: 2>} : (f32[s0, s1, 16]) -> f32[s0, s1, 1] loc(#loc83)
    %93 = dsx.mul %50, %50 : f32[s0, s1, 1] loc(#loc83)
    %94 = dsx.mul %93, %50 : f32[s0, s1, 1] loc(#loc83)
    %95 = dsx.constant {value = -0.5} : f32[] loc(#loc83)
    %96 = dsx.mul %92, %95 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc83)
    %97 = dsx.mul %96, %94 : f32[s0, s1, 1] loc(#loc83)
    %98 = dsx.constant {value = 16.0} : f32[] loc(#loc84)
    %99 = dsx.div %97, %98 : (f32[s0, s1, 1], f32[]) -> f32[s0, s1, 1] loc(#loc84)
    %100 = dsx.broadcast %99 : (f32[s0, s1, 1]) -> f32[s0, s1, 16] loc(#loc84)
    %101 = dsx.constant {value = 2.0} : f32[] loc(#loc84)
    %102 = dsx.mul %43, %101 : (f32[s0, s1, 16], f32[]) -> f32[s0, s1, 16] loc(#loc84)
    %103 = dsx.mul %100, %102 : f32[s0, s1, 16] loc(#loc84)
    %104 = dsx.add %91, %103 : f32[s0, s1, 16] loc(#loc84)
    %105, %106, %107, %108, %109, %110, %111, %112, %113, %114 = dsx.call_grad %40, %104 {outputs = array<i64: 2>, inputs = array<i64: 0, 1, 2, 3, 4, 8, 9, 10, 11, 12>} : (call, f32[s0, s1, 16]) -> f32[s0, s1, 16], f32[16], f32[16, 16], f32[8, 16], f32[8, 16], f32[16, 16], f32[16], f32[24, 16], f32[24, 16], f32[16, 24] loc(#loc85)
    %115, %116, %117, %118, %119, %120, %121, %122, %123, %124 = dsx.call_grad %27, %105 {outputs = array<i64: 2>, inputs = array<i64: 0, 1, 2, 3, 4, 8, 9, 10, 11, 12>} : (call, f32[s0, s1, 16]) -> f32[s0, s1, 16], f32[16], f32[16, 16], f32[8, 16], f32[8, 16], f32[16, 16], f32[16], f32[24, 16], f32[24, 16], f32[16, 24] loc(#loc86)
    %125 = dsx.embedding_grad %115, %0 {padding = 0} : (f32[s0, s1, 16], i64[s0, s1]) -> f32[61, 16] loc(#loc87)
    dsx.gradient @model.embed_tokens.weight %125 : f32[61, 16]
    dsx.gradient @model.layers.0.input_layernorm.weight %116 : f32[16]
    dsx.gradient @model.layers.0.self_attn.q_proj.weight %117 : f32[16, 16]
    dsx.gradient @model.layers.0.self_attn.k_proj.weight %118 : f32[8, 16]
    dsx.gradient @model.layers.0.self_attn.v_proj.weight %119 : f32[8, 16]
    dsx.gradient @model.layers.0.self_attn.o_proj.weight %120 : f32[16, 16]
    dsx.gradient @model.layers.0.post_attention_layernorm.weight %121 : f32[16]
    dsx.gradient @model.layers.0.mlp.gate_proj.weight %122 : f32[24, 16]
    dsx.gradient @model.layers.0.mlp.up_proj.weight %123 : f32[24, 16]
    dsx.gradient @model.layers.0.mlp.down_proj.weight %124 : f32[16, 24]
    dsx.gradient @model.layers.1.input_layernorm.weight %106 : f32[16]
    dsx.gradient @model.layers.1.self_attn.q_proj.weight %107 : f32[16, 16]
    dsx.gradient @model.layers.1.self_attn.k_proj.weight %108 : f32[8, 16]
    dsx.gradient @model.layers.1.self_attn.v_proj.weight %109 : f32[8, 16]
    dsx.gradient @model.layers.1.self_attn.o_proj.weight %110 : f32[16, 16]
    dsx.gradient @model.layers.1.post_attention_layernorm.weight %111 : f32[16]
    dsx.gradient @model.layers.1.mlp.gate_proj.weight %112 : f32[24, 16]
    dsx.gradient @model.layers.1.mlp.up_proj.weight %113 : f32[24, 16]
    dsx.gradient @model.layers.1.mlp.down_proj.weight %114 : f32[16, 24]
    dsx.gradient @model.norm.weight %89 : f32[16]
    dsx.gradient @lm_head.weight %83 : f32[61, 16]
  }
}
#loc0 = loc("input_layernorm"("modeling_llama.py":65:0))
#loc1 = loc("input_layernorm"("modeling_llama.py":66:0))
#loc2 = loc("input_layernorm"("modeling_llama.py":67:0))
#loc3 = loc("self_attn.q_proj"("modeling_llama.py":244:0))
#loc4 = loc("self_attn"("modeling_llama.py":244:0))
#loc5 = loc("self_attn.k_proj"("modeling_llama.py":245:0))
#loc6 = loc("self_attn"("modeling_llama.py":245:0))
#loc7 = loc("self_attn.v_proj"("modeling_llama.py":246:0))
#loc8 = loc("self_attn"("modeling_llama.py":246:0))
#loc9 = loc("self_attn"("modeling_llama.py":145:0))
#loc10 = loc("self_attn"("modeling_llama.py":146:0))
#loc11 = loc("self_attn"("modeling_llama.py":147:0))
#loc12 = loc("self_attn"("modeling_llama.py":121:0))
#loc13 = loc("self_attn"("modeling_llama.py":122:0))
#loc14 = loc("self_attn"("modeling_llama.py":123:0))
#loc15 = loc("self_attn"("modeling_llama.py":148:0))
#loc16 = loc("self_attn"("sdpa_attention.py":27:0))
#loc17 = loc("self_attn"("sdpa_attention.py":28:0))
#loc18 = loc("self_attn"("sdpa_attention.py":183:0))
#loc19 = loc("self_attn"("sdpa_attention.py":196:0))
#loc20 = loc("self_attn.o_proj"("modeling_llama.py":270:0))
#loc21 = loc("modeling_llama.py":308:0)
#loc22 = loc("post_attention_layernorm"("modeling_llama.py":65:0))
#loc23 = loc("post_attention_layernorm"("modeling_llama.py":66:0))
#loc24 = loc("post_attention_layernorm"("modeling_llama.py":67:0))
#loc25 = loc("mlp.gate_proj"("modeling_llama.py":164:0))
#loc26 = loc("mlp.act_fn"("activations.py":103:0))
#loc27 = loc("mlp.up_proj"("modeling_llama.py":164:0))
#loc28 = loc("mlp"("modeling_llama.py":164:0))
#loc29 = loc("mlp.down_proj"("modeling_llama.py":164:0))
#loc30 = loc("modeling_llama.py":314:0)
#loc31 = loc("grad"(#loc29))
#loc32 = loc("grad"(#loc28))
#loc33 = loc("grad"(#loc27))
#loc34 = loc("grad"(#loc26))
#loc35 = loc("grad"(#loc25))
#loc36 = loc("grad"(#loc24))
#loc37 = loc("grad"(#loc23))
#loc38 = loc("grad"(#loc22))
#loc39 = loc("grad"(#loc20))
#loc40 = loc("self_attn"("modeling_llama.py":269:0))
#loc41 = loc("grad"(#loc40))
#loc42 = loc("grad"(#loc19))
#loc43 = loc("grad"(#loc18))
#loc44 = loc("grad"(#loc17))
#loc45 = loc("grad"(#loc16))
#loc46 = loc("grad"(#loc15))
#loc47 = loc("grad"(#loc14))
#loc48 = loc("grad"(#loc13))
#loc49 = loc("grad"(#loc12))
#loc50 = loc("grad"(#loc11))
#loc51 = loc("grad"(#loc8))
#loc52 = loc("grad"(#loc7))
#loc53 = loc("grad"(#loc6))
#loc54 = loc("grad"(#loc5))
#loc55 = loc("grad"(#loc4))
#loc56 = loc("grad"(#loc3))
#loc57 = loc("grad"(#loc2))
#loc58 = loc("grad"(#loc1))
#loc59 = loc("grad"(#loc0))
#loc60 = loc("model.embed_tokens"("modeling_llama.py":372:0))
#loc61 = loc("model"("masking_utils.py":846:0))
#loc62 = loc("model"("masking_utils.py":77:0))
#loc63 = loc("model"("masking_utils.py":174:0))
#loc64 = loc("model"("masking_utils.py":53:0))
#loc65 = loc("model.rotary_emb"("modeling_llama.py":111:0))
#loc66 = loc("model.rotary_emb"("modeling_llama.py":112:0))
#loc67 = loc("model.rotary_emb"("modeling_llama.py":113:0))
#loc68 = loc("model.rotary_emb"("modeling_llama.py":114:0))
#loc69 = loc("model.layers.0"("modeling_llama.py":394:0))
#loc70 = loc("model.layers.1"("modeling_llama.py":394:0))
#loc71 = loc("model.norm"("modeling_llama.py":65:0))
#loc72 = loc("model.norm"("modeling_llama.py":66:0))
#loc73 = loc("model.norm"("modeling_llama.py":67:0))
#loc74 = loc("lm_head"("modeling_llama.py":471:0))
#loc75 = loc("loss_utils.py":67:0)
#loc76 = loc("loss_utils.py":68:0)
#loc77 = loc("loss_utils.py":44:0)
#loc78 = loc("grad"(#loc77))
#loc79 = loc("loss_utils.py":71:0)
#loc80 = loc("grad"(#loc79))
#loc81 = loc("grad"(#loc74))
#loc82 = loc("grad"(#loc73))
#loc83 = loc("grad"(#loc72))
#loc84 = loc("grad"(#loc71))
#loc85 = loc("grad"(#loc70))
#loc86 = loc("grad"(#loc69))
#loc87 = loc("grad"(#loc60))
