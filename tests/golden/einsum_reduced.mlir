module {
  func.func @main(
    %arg0: tensor<2x3x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<3x4xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<4xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [0, 2] : (tensor<2x3x5xf32>, tensor<f32>) -> tensor<3xf32>
    %1 = stablehlo.dot_general %0, %arg1, contracting_dims = [0] x [0], precision = [HIGHEST, HIGHEST] : (tensor<3xf32>, tensor<3x4xf32>) -> tensor<4xf32>
    return %1 : tensor<4xf32>
  }
}
