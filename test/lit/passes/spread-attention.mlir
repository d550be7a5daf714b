// RUN: dsx-opt --dsx-sequence-parallel=ranks=3 --dsx-spread-attention %s \
// RUN:   | FileCheck %s --check-prefix=ULYSSES --implicit-check-not=dsx.reshard --implicit-check-not="spread ="
// RUN: dsx-opt --dsx-sequence-parallel="ranks=3 ring" --dsx-spread-attention %s \
// RUN:   | FileCheck %s --check-prefix=RING --implicit-check-not=dsx.rotate --implicit-check-not="spread ="

// Four reshards trade positions for heads and back. A fifth gathers the output.
// ULYSSES: %[[Q:.*]] = dsx.reshard {{.*}} -> f32[1, 2, 12, 8]{sp: varying}
// ULYSSES: %[[K:.*]] = dsx.reshard {{.*}} -> f32[1, 1, 12, 8]{sp: varying}
// ULYSSES: %[[V:.*]] = dsx.reshard {{.*}} -> f32[1, 1, 12, 5]{sp: varying}
// ULYSSES: %[[Y:.*]], %{{.*}} = dsx.attention %[[Q]], %[[K]], %[[V]]
// ULYSSES: %[[BACK:.*]] = dsx.reshard %[[Y]] {{.*}} -> f32[1, 6, 4, 5]{sp: varying}
// ULYSSES: dsx.reshard %[[BACK]] {{.*}} -> f32[1, 6, 12, 5]

// The queries stay, and keys and values go round together, in ranks - 1 steps.
// RING-NOT: dsx.reshard
// RING:     dsx.attention %[[Q:[0-9]+]],
// RING:     %[[NEXT:.*]] = dsx.rotate {{.*}} : f32[1, 3, 4, 13]{sp: varying}
// RING:     dsx.attention %[[Q]],
// RING:     dsx.rotate %[[NEXT]]
// RING:     dsx.attention %[[Q]],
// RING-NOT: dsx.attention
// RING:     dsx.reshard {{.*}} dim 2, [3 of 2, 3 of 2 reversed]>} {{.*}} -> f32[1, 6, 12, 5]
dsx.func @step {
  %q = dsx.input {index = 0, name = "q"} : f32[1, 6, 12, 8]
  %k = dsx.input {index = 1, name = "k"} : f32[1, 3, 12, 8]
  %v = dsx.input {index = 2, name = "v"} : f32[1, 3, 12, 5]
  %y, %lse = dsx.attention %q, %k, %v {scale = 1.0}
      : (f32[1, 6, 12, 8], f32[1, 3, 12, 8], f32[1, 3, 12, 5]) -> f32[1, 6, 12, 5], f32[1, 6, 12]
  dsx.output %y {index = 0} : f32[1, 6, 12, 5]
}
