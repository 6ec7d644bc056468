module {
  func.func @main(
    %arg0: tensor<2x3x4x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<5x3x6xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<6x4x2x3xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.dot_general %arg0, %arg1, batching_dims = [1] x [1], contracting_dims = [3] x [0], precision = [HIGHEST, HIGHEST] : (tensor<2x3x4x5xf32>, tensor<5x3x6xf32>) -> tensor<3x2x4x6xf32>
    %1 = stablehlo.transpose %0, dims = [3, 2, 1, 0] : (tensor<3x2x4x6xf32>) -> tensor<6x4x2x3xf32>
    return %1 : tensor<6x4x2x3xf32>
  }
}
