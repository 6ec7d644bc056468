module {
  func.func @main(%arg0: tensor<3x3x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}, %arg1: tensor<4x2xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}) -> (tensor<3x2xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %0 = stablehlo.iota dim = 1 : tensor<3x3x4xi64>
    %1 = stablehlo.iota dim = 0 : tensor<3x3x4xi64>
    %2 = stablehlo.compare EQ, %0, %1 : (tensor<3x3x4xi64>, tensor<3x3x4xi64>) -> tensor<3x3x4xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %3 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<3x3x4xf32>
    %4 = stablehlo.select %2, %arg0, %3 : tensor<3x3x4xi1>, tensor<3x3x4xf32>
    %5 = stablehlo.reduce(%4 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<3x3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
    %6 = stablehlo.dot_general %5, %arg1, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
    return %6 : tensor<3x2xf32>
  }
}
