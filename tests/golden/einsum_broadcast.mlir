module {
  func.func @main(
    %arg0: tensor<1x3x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<5x1x2xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<5x3x2xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [0] : (tensor<1x3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
    %1 = stablehlo.reduce(%arg1 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<5x1x2xf32>, tensor<f32>) -> tensor<5x2xf32>
    %2 = stablehlo.reduce(%0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<3x4xf32>, tensor<f32>) -> tensor<3xf32>
    %3 = stablehlo.dot_general %2, %1, contracting_dims = [] x [], precision = [HIGHEST, HIGHEST] : (tensor<3xf32>, tensor<5x2xf32>) -> tensor<3x5x2xf32>
    %4 = stablehlo.transpose %3, dims = [1, 0, 2] : (tensor<3x5x2xf32>) -> tensor<5x3x2xf32>
    return %4 : tensor<5x3x2xf32>
  }
}
