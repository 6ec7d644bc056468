module {
  func.func @main(
    %arg0: tensor<2x3x4x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<3x5x6xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<2x3x4x6xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.dot_general %arg0, %arg1, batching_dims = [1] x [0], contracting_dims = [3] x [1], precision = [HIGHEST, HIGHEST] : (tensor<2x3x4x5xf32>, tensor<3x5x6xf32>) -> tensor<3x2x4x6xf32>
    %1 = stablehlo.transpose %0, dims = [1, 0, 2, 3] : (tensor<3x2x4x6xf32>) -> tensor<2x3x4x6xf32>
    return %1 : tensor<2x3x4x6xf32>
  }
}
