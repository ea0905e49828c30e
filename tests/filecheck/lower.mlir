// RUN: lowfp-opt %s -p 'form-kernels,plan-memory,select-tiles{target="x86-64-v3"},lower' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<12x128xf32>
  %panels = nn.weight named panels : !nn.tensor<2x128x64xe5m2>
  %w = lowfp.unpack %panels : !nn.tensor<128x128xe5m2>
  %y = lowfp.scaled_matmul %x, %w accumulate f32 promote-every 128 scales [none, none] : !nn.tensor<12x128xf32>
  nn.output %y named y
}

// AVX2 has registers for 6 rows of 16 sums.
// CHECK: func.func private @tile_fma_f32_6x16
// CHECK: scf.for
// CHECK: simd.fma {{.*}} : vector<16xf32>
// CHECK: func.func private @matmul_0_body
// CHECK: simd.load {{.*}} : vector<64xui8>
// CHECK: simd.bitcast {{.*}} : vector<64xf16>
// CHECK: func.call @tile_fma_f32_6x16
// CHECK: func.func @lowfp_main
// CHECK: func.call @matmul_0_launch
