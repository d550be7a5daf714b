// RUN: dsx-opt --dsx-start-moves %s | FileCheck %s --implicit-check-not=sums

#rows = #dsx.split<tp = 2, dim 0, [4 of 1]>
#columns = #dsx.split<tp = 2, dim 1, [6 of 1]>
module attributes {dsx.mesh = #dsx.mesh<tp = 2>} {
  dsx.func @reshards {
    %x = dsx.input {index = 0, name = "x"} : f32[4, 6]{tp: partial}
    // CHECK:      %[[T:.*]] = dsx.reduce_scatter %x {{.*}}activation{{.*}}to = #dsx.split<tp = 2, dim 0,
    // CHECK-NEXT: %[[ROWS:.*]] = dsx.wait %[[T]]
    %rows = dsx.reshard %x {axis = "tp", sums, to = #rows} : (f32[4, 6]{tp: partial}) -> f32[2, 6]{tp: varying}
    // CHECK-NEXT: %[[T:.*]] = dsx.all_to_all %[[ROWS]] {{.*}}activation
    // CHECK-NEXT: %[[COLUMNS:.*]] = dsx.wait %[[T]]
    %columns = dsx.reshard %rows {axis = "tp", from = #rows, to = #columns}
        : (f32[2, 6]{tp: varying}) -> f32[4, 3]{tp: varying}
    // CHECK-NEXT: %[[T:.*]] = dsx.all_gather %[[COLUMNS]] {{.*}}activation{{.*}}from = #dsx.split<tp = 2, dim 1,
    // CHECK-NEXT: %[[WHOLE:.*]] = dsx.wait %[[T]]
    %whole = dsx.reshard %columns {axis = "tp", from = #columns} : (f32[4, 3]{tp: varying}) -> f32[4, 6]
    // CHECK-NEXT: dsx.output %[[WHOLE]]
    dsx.output %whole {index = 0} : f32[4, 6]
    // CHECK-NEXT: dsx.all_reduce %x {{.*}}activation
    %sum = dsx.reshard %x {axis = "tp", sums} : (f32[4, 6]{tp: partial}) -> f32[4, 6]
    // CHECK:      dsx.replicate %[[ROWS]] {{.*}}activation
    %first = dsx.reshard %rows {axis = "tp"} : (f32[2, 6]{tp: varying}) -> f32[2, 6]
  }

  dsx.func @others {
    %x = dsx.input {index = 0, name = "x"} : f32[4, 6]{tp: varying}
    %sent = dsx.input {index = 1, name = "sent"} : i64[2, 3]
    %received = dsx.input {index = 2, name = "received"} : i64[2, 3]
    // CHECK: dsx.send_next %x {{.*}}activation
    %next = dsx.rotate %x {axis = "tp"} : f32[4, 6]{tp: varying}
    %after = dsx.measure %received : (i64[2, 3]) -> i64[measured(0, 4)]
    // CHECK: dsx.all_to_all %x, %sent, %received, {{.*}}activation{{.*}} -> token<f32[measured(0, 4), 6]
    %moved = dsx.migrate %x, %sent, %received, %after {axis = "tp"}
        : (f32[4, 6]{tp: varying}, i64[2, 3], i64[2, 3], i64[measured(0, 4)]) -> f32[measured(0, 4), 6]{tp: varying}
  }
}
