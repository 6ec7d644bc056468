module {
  func.func @main(
    %arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<5x3x4xf32> {fxhlo.name = "args_1", fxhlo.role = "input"},
    %arg2: tensor<2x4xf32> {fxhlo.name = "args_2", fxhlo.role = "input"}
  ) -> (
    tensor<2x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.dot_general %arg0, %arg2, batching_dims = [0] x [0], contracting_dims = [] x [], precision = [HIGHEST, HIGHEST] : (tensor<2x3xf32>, tensor<2x4xf32>) -> tensor<2x3x4xf32>
    %1 = stablehlo.dot_general %arg1, %0, contracting_dims = [1, 2] x [1, 2], precision = [HIGHEST, HIGHEST] : (tensor<5x3x4xf32>, tensor<2x3x4xf32>) -> tensor<5x2xf32>
    %2 = stablehlo.transpose %1, dims = [1, 0] : (tensor<5x2xf32>) -> tensor<2x5xf32>
    return %2 : tensor<2x5xf32>
  }
}
