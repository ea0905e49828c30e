// RUN: lowfp-opt %s -p 'fuse-scales,select-accumulator,shard-experts{expert_parallel=true rank=1 ranks=2 wire="e4m3"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %experts = nn.input named experts : !nn.tensor<[n]xi64>
  %up = nn.weight named up : !nn.tensor<5x8x7xf32>
  %down = nn.weight named down : !nn.tensor<5x7x8xf32>
  %h = nn.matmul %x, %up, %experts routed true at up : !nn.tensor<[n]x7xf32>
  %a = nn.erf %h : !nn.tensor<[n]x7xf32>
  %y = nn.matmul %a, %down, %experts routed true at down : !nn.tensor<[n]x8xf32>
  nn.output %y named y
}

// Dispatch, experts 2 to 4 with nothing sent between their two matmuls, and combine.
// CHECK:      [[ROWS:%\w+]] = lowfp.all_to_all_rows %x, {{.*}} rank 1 ranks 2 format e4m3
// CHECK-NEXT: [[UP:%\w+]] = nn.slice %up axis 0 start 2 {{.*}} : !nn.tensor<3x8x7xf32>
// CHECK-NEXT: [[OWN:%\w+]] = nn.sub %experts
// CHECK-NEXT: [[H:%\w+]] = lowfp.scaled_matmul [[ROWS]], [[UP]], [[OWN]]
// CHECK-NEXT: [[A:%\w+]] = nn.erf [[H]]
// CHECK-NEXT: [[DOWN:%\w+]] = nn.slice %down axis 0 start 2
// CHECK-NEXT: [[PART:%\w+]] = lowfp.scaled_matmul [[A]], [[DOWN]], [[OWN]]
// CHECK:      %y = lowfp.all_to_all_rows [[PART]]
