module {
  func.func @main(
    %arg0: tensor<3x3x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<4x2xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<3x2xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %c = stablehlo.constant dense<[[[true, true, true, true], [false, false, false, false], [false, false, false, false]], [[false, false, false, false], [true, true, true, true], [false, false, false, false]], [[false, false, false, false], [false, false, false, false], [true, true, true, true]]]> : tensor<3x3x4xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<3x3x4xf32>
    %0 = stablehlo.select %c, %arg0, %cst_0 : tensor<3x3x4xi1>, tensor<3x3x4xf32>
    %1 = stablehlo.reduce(%0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<3x3x4xf32>, tensor<f32>) -> tensor<3x4xf32>
    %2 = stablehlo.dot_general %1, %arg1, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
    return %2 : tensor<3x2xf32>
  }
}
