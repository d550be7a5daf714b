// RUN: dsx-opt --dsx-specialize-backward=outputs=0 --dsx-simplify %s | FileCheck %s

dsx.parameter @both : f32[16]
dsx.parameter @head : f32[16]
dsx.bucket @b {members = [@both, @head], offsets = array<i64: 0, 16>} : f32[32]

// Only output 1 leads to @head, which gets no gradient at all, not exp(0).
// CHECK-LABEL: dsx.func @backward
// CHECK-NEXT: %cotangent = dsx.cotangent {index = 0}
// CHECK-NEXT: dsx.pack @b %cotangent {members = [@both]}
dsx.func @backward {
  %a = dsx.cotangent {index = 0} : f32[16]
  %b = dsx.cotangent {index = 1} : f32[16]
  %sum = dsx.add %a, %b : f32[16]
  %hooked = dsx.exp %b : f32[16]
  %p = dsx.pack @b %sum, %hooked {members = [@both, @head]} : (f32[16], f32[16]) -> f32[32]
  dsx.accumulate @b %p {scale = 1.0} : f32[32]
}
