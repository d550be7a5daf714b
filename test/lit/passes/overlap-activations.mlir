// RUN: dsx-opt --dsx-start-moves --dsx-overlap-activations %s | FileCheck %s

module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  // A product that nothing waits for goes under the collective.
  // CHECK-LABEL: @earlier
  // CHECK:      dsx.matmul %x, %w
  // CHECK-NEXT: %[[T:.*]] = dsx.all_reduce
  // CHECK-NEXT: dsx.matmul %w, %x
  // CHECK-NEXT: dsx.wait %[[T]]
  dsx.func @earlier {
    %x = dsx.input {index = 0, name = "x"} : f32[8, 8]
    %w = dsx.input {index = 1, name = "w"} : f32[8, 8]
    %free = dsx.matmul %w, %x : f32[8, 8]
    %h = dsx.matmul %x, %w : (f32[8, 8], f32[8, 8]) -> f32[8, 8]{tp: partial}
    %y = dsx.reshard %h {axis = "tp", sums} : (f32[8, 8]{tp: partial}) -> f32[8, 8]
    %z = dsx.add %y, %free : f32[8, 8]
    dsx.output %z {index = 0} : f32[8, 8]
  }

  // Of two halves, the second computes while the first communicates.
  // CHECK-LABEL: @halves
  // CHECK:     dsx.matmul %a, %a
  // CHECK:     %[[A:.*]] = dsx.all_reduce
  // CHECK-NOT: dsx.wait
  // CHECK:     dsx.matmul %b, %b
  // CHECK:     dsx.wait %[[A]]
  dsx.func @halves {
    %a = dsx.input {index = 0, name = "a"} : f32[8, 8]
    %b = dsx.input {index = 1, name = "b"} : f32[8, 8]
    %p = dsx.matmul %a, %a : (f32[8, 8], f32[8, 8]) -> f32[8, 8]{tp: partial}
    %y = dsx.reshard %p {axis = "tp", sums} : (f32[8, 8]{tp: partial}) -> f32[8, 8]
    %q = dsx.matmul %b, %b : (f32[8, 8], f32[8, 8]) -> f32[8, 8]{tp: partial}
    %z = dsx.reshard %q {axis = "tp", sums} : (f32[8, 8]{tp: partial}) -> f32[8, 8]
    %sum = dsx.add %y, %z : f32[8, 8]
    dsx.output %sum {index = 0} : f32[8, 8]
  }
}
