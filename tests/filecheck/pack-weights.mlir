// RUN: lowfp-opt %s -p select-accumulator,pack-weights | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %w = nn.weight named w : !nn.tensor<8x100xe4m3>
  %v = nn.weight named v : !nn.tensor<100x32xe2m1>
  // CHECK:      nn.pad %w, {{.*}} : !nn.tensor<8x128xe4m3>
  // CHECK:      [[PANELS:%\w+]] = nn.transpose {{.*}} : !nn.tensor<2x8x64xe4m3>
  // CHECK-NEXT: [[W:%\w+]] = lowfp.unpack [[PANELS]] : !nn.tensor<8x100xe4m3>
  // CHECK-NEXT: %h = lowfp.scaled_matmul %x, [[W]]
  %h = lowfp.scaled_matmul %x, %w scales [none, none] : !nn.tensor<[n]x100xf32>
  // CHECK:      [[PAIRS:%\w+]] = nn.or {{.*}} : !nn.tensor<1x100x16xu8>
  // CHECK-NEXT: lowfp.unpack [[PAIRS]] bits 4 : !nn.tensor<100x32xe2m1>
  %y = lowfp.scaled_matmul %h, %v scales [none, none] : !nn.tensor<[n]x32xf32>
  nn.output %y named y
}
