module {
  func.func @main(
    %arg0: tensor<2x4x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<2x4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.iota dim = 1 : tensor<4x5xi64>
    %1 = stablehlo.iota dim = 0 : tensor<4x5xi64>
    %2 = stablehlo.subtract %0, %1 : tensor<4x5xi64>
    %c = stablehlo.constant dense<2> : tensor<4x5xi64>
    %3 = stablehlo.compare GE, %2, %c : (tensor<4x5xi64>, tensor<4x5xi64>) -> tensor<4x5xi1>
    %4 = stablehlo.broadcast_in_dim %3, dims = [1, 2] : (tensor<4x5xi1>) -> tensor<2x4x5xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<2x4x5xf32>
    %5 = stablehlo.select %4, %arg0, %cst : tensor<2x4x5xi1>, tensor<2x4x5xf32>
    return %5 : tensor<2x4x5xf32>
  }
}
