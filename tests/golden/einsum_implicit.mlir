module {
  func.func @main(
    %arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<3x4xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<4x2xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
    %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<2x4xf32>) -> tensor<4x2xf32>
    return %1 : tensor<4x2xf32>
  }
}
