// RUN: lowfp-opt %s -p 'apply-recipe{recipe="e4m3-block+act"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x256xf32>
  %k = nn.input named k : !nn.tensor<64x[n]xf32>
  %w = nn.weight named w : !nn.tensor<256x64xf32>
  %y = nn.matmul %x, %w at fc : !nn.tensor<[n]x64xf32>
  %scores = nn.matmul %y, %k at attention : !nn.tensor<[n]x[n]xf32>
  nn.output %scores named y
}

// CHECK:      [[QX:%\w+]] = lowfp.quantize %x rounding nearest-even saturate true rule amax target 448.0 at fc : !lowfp.tensor<[n]x256xe4m3, block = [1, 128], scale = f32>
// CHECK-NEXT: [[X:%\w+]] = lowfp.dequantize [[QX]]
// CHECK-NEXT: [[QW:%\w+]] = lowfp.quantize %w {{.*}} : !lowfp.tensor<256x64xe4m3, block = [128, 128], scale = f32>
// CHECK-NEXT: [[W:%\w+]] = lowfp.dequantize [[QW]]
// CHECK-NEXT: %y = nn.matmul [[X]], [[W]]
// CHECK-NEXT: %scores = nn.matmul %y, %k
