// RUN: lowfp-opt %s -p 'fuse-scales,select-accumulator,shard{rank=1 ranks=2 wire="e4m3"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %up = nn.weight named up : !nn.tensor<8x7xf32>
  %down = nn.weight named down : !nn.tensor<7x8xf32>
  %h = nn.matmul %x, %up at up : !nn.tensor<[n]x7xf32>
  %a = nn.erf %h : !nn.tensor<[n]x7xf32>
  %y = nn.matmul %a, %down at down : !nn.tensor<[n]x8xf32>
  nn.output %y named y
}

// Columns 3 to 6 of the first weights, the same rows of the second, and a sum across the wire.
// CHECK:      [[UP:%\w+]] = nn.slice %up axis 1 start 3 {{.*}} : !nn.tensor<8x4xf32>
// CHECK-NEXT: [[H:%\w+]] = lowfp.scaled_matmul %x, [[UP]]
// CHECK-NEXT: [[A:%\w+]] = nn.erf [[H]] : !nn.tensor<[n]x4xf32>
// CHECK-NEXT: [[DOWN:%\w+]] = nn.slice %down axis 0 start 3 {{.*}} : !nn.tensor<4x8xf32>
// CHECK-NEXT: [[PART:%\w+]] = lowfp.scaled_matmul [[A]], [[DOWN]]
// CHECK-NEXT: %y = lowfp.all_reduce [[PART]] rank 1 ranks 2 format e4m3 block 128 scale-type bf16 saturate true scales own by add
