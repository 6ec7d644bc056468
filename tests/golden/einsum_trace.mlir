module {
  func.func @main(%arg0: tensor<2x4x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}) -> (tensor<2xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %0 = stablehlo.iota dim = 2 : tensor<2x4x4xi64>
    %1 = stablehlo.iota dim = 1 : tensor<2x4x4xi64>
    %2 = stablehlo.compare EQ, %0, %1 : (tensor<2x4x4xi64>, tensor<2x4x4xi64>) -> tensor<2x4x4xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %3 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x4x4xf32>
    %4 = stablehlo.select %2, %arg0, %3 : tensor<2x4x4xi1>, tensor<2x4x4xf32>
    %5 = stablehlo.reduce(%4 init: %cst) applies stablehlo.add across dimensions = [2] : (tensor<2x4x4xf32>, tensor<f32>) -> tensor<2x4xf32>
    %6 = stablehlo.reduce(%5 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<2x4xf32>, tensor<f32>) -> tensor<2xf32>
    return %6 : tensor<2xf32>
  }
}
