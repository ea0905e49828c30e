// RUN: not lowfp-opt %s -p check-weights 2>&1 | filecheck %s

nn.graph named main {
  %i = nn.iota : !nn.tensor<100000000000xi64>
  %y = nn.reduce %i by add axis 0 at total : !nn.tensor<1xi64>
  nn.output %y named y
}

// CHECK: this constant takes 100,000,000,000 steps to compute
