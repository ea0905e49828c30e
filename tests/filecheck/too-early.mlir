// Each pass that has a predecessor, on the IR as a front end wrote it or with just one pass missing.
// RUN: not lowfp-opt %s -p differentiate 2>&1 | filecheck %s --check-prefix PAIR
// RUN: not lowfp-opt %s -p raise,sink-transposes 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,smooth 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,fit 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,round-results 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,calibrate 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,apply-recipe 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,fuse-scales 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,lower 2>&1 | filecheck %s --check-prefix GRADIENT
// RUN: not lowfp-opt %s -p raise,differentiate,select-accumulator 2>&1 | filecheck %s --check-prefix MATMUL
// RUN: not lowfp-opt %s -p raise,differentiate,lower 2>&1 | filecheck %s --check-prefix MATMUL
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,shard-experts 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,shard 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,count-overflows 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,check-weights 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,expand-softmax 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,expand-math 2>&1 | filecheck %s --check-prefix SUM
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-collectives 2>&1 | filecheck %s --check-prefix MATH
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-quantize 2>&1 | filecheck %s --check-prefix COLLECTIVE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,pack-weights 2>&1 | filecheck %s --check-prefix QUANTIZE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,expand-convolutions 2>&1 | filecheck %s --check-prefix QUANTIZE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,tabulate 2>&1 | filecheck %s --check-prefix QUANTIZE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,hoist-constants 2>&1 | filecheck %s --check-prefix QUANTIZE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,form-kernels 2>&1 | filecheck %s --check-prefix QUANTIZE
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,expand-quantize,plan-memory 2>&1 | filecheck %s --check-prefix KERNEL
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,expand-quantize,form-kernels,select-tiles 2>&1 | filecheck %s --check-prefix MEMORY
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,expand-quantize,form-kernels,lower 2>&1 | filecheck %s --check-prefix MEMORY
// RUN: not lowfp-opt %s -p raise,differentiate,fuse-scales,select-accumulator,expand-math,expand-collectives,expand-quantize,form-kernels,raise 2>&1 | filecheck %s --check-prefix LATE

nn.graph named main {
  %x = nn.input named x : !nn.tensor<4x4xf32>
  %s = nn.weight named s : !nn.tensor<1x1xf32>
  %q = lowfp.quantize %x, %s rounding nearest-even saturate true given [scales] : !lowfp.tensor<4x4xe4m3, block = [*, *], scale = f32>
  %codes = lowfp.part %q named codes : !nn.tensor<4x4xe4m3>
  %again = lowfp.assemble %codes, %s at input : !lowfp.tensor<4x4xe4m3, block = [*, *], scale = f32>
  %d = lowfp.dequantize %again : !nn.tensor<4x4xf32>
  %h = nn.matmul %d, %x at fc : !nn.tensor<4x4xf32>
  %e = nn.exp %h at act : !nn.tensor<4x4xf32>
  %y = lowfp.all_reduce %e rank 0 ranks 2 format full by add : !nn.tensor<4x4xf32>
  %t = nn.input named t : !nn.tensor<f32>
  %g = nn.gradient %t, %t, %t : !nn.tensor<f32>
  nn.output %y named y
  nn.output %g named g
}

// PAIR: differentiate cannot take lowfp.assemble at 'input': run raise first
// GRADIENT: cannot take nn.gradient: run differentiate first
// MATMUL: cannot take nn.matmul at 'fc': run fuse-scales first
// SUM: cannot take lowfp.scaled_matmul at 'fc': run select-accumulator first
// MATH: expand-collectives cannot take nn.exp at 'act': run expand-math first
// COLLECTIVE: expand-quantize cannot take lowfp.all_reduce: run expand-collectives first
// QUANTIZE: cannot take lowfp.quantize: run expand-quantize first
// KERNEL: plan-memory cannot take {{.*}}: run form-kernels first
// MEMORY: cannot take nn.weight: run plan-memory first
// LATE: raise cannot take nn.call{{.*}}: it works on IR from before form-kernels
