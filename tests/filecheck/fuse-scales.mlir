// RUN: lowfp-opt %s -p fuse-scales | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x64xf32>
  %codes = nn.weight named codes : !nn.tensor<64x64xe4m3>

  %row_scales = nn.weight named row_scales : !nn.tensor<64x1xf32>
  %rows = lowfp.assemble %codes, %row_scales : !lowfp.tensor<64x64xe4m3, block = [1, *], scale = f32>
  %wide = lowfp.dequantize %rows : !nn.tensor<64x64xf32>
  %transposed = nn.transpose %wide order [1, 0] : !nn.tensor<64x64xf32>
  // CHECK: [[T:%\w+]] = lowfp.assemble {{.*}} block = [*, 1]
  // CHECK: %per_channel = lowfp.scaled_matmul %x, [[T]] scales [none, epilogue]
  %per_channel = nn.matmul %x, %transposed : !nn.tensor<[n]x64xf32>
  // CHECK: %each_k = lowfp.scaled_matmul %per_channel, %rows scales [none, operand]
  %each_k = nn.matmul %per_channel, %wide : !nn.tensor<[n]x64xf32>

  %block_scales = nn.weight named block_scales : !nn.tensor<2x2xf32>
  %blocks = lowfp.assemble %codes, %block_scales : !lowfp.tensor<64x64xe4m3, block = [32, 32], scale = f32>
  %from_blocks = lowfp.dequantize %blocks : !nn.tensor<64x64xf32>
  // CHECK: %blocked = lowfp.scaled_matmul %each_k, %blocks scales [none, per-block]
  %blocked = nn.matmul %each_k, %from_blocks : !nn.tensor<[n]x64xf32>

  %powers = nn.weight named powers : !nn.tensor<2x64xe8m0>
  %mx = lowfp.assemble %codes, %powers : !lowfp.tensor<64x64xe4m3, block = [32, 1], scale = e8m0>
  %from_mx = lowfp.dequantize %mx : !nn.tensor<64x64xf32>
  // CHECK: %exact = lowfp.scaled_matmul %blocked, %mx scales [none, operand]
  %exact = nn.matmul %blocked, %from_mx : !nn.tensor<[n]x64xf32>

  // A scale crosses neither a rounding nor a nonlinearity.
  %half = nn.cast %wide : !nn.tensor<64x64xf16>
  %back = nn.cast %half : !nn.tensor<64x64xf32>
  // CHECK: %rounded = lowfp.scaled_matmul %exact, %half scales [none, none]
  %rounded = nn.matmul %exact, %back : !nn.tensor<[n]x64xf32>
  %bent = nn.abs %wide : !nn.tensor<64x64xf32>
  // CHECK: %y = lowfp.scaled_matmul %rounded, %bent scales [none, none]
  %y = nn.matmul %rounded, %bent : !nn.tensor<[n]x64xf32>
  nn.output %y named y
}
