module {
  func.func @main(
    %arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<3x4xf32> {fxhlo.name = "args_1", fxhlo.role = "input"},
    %arg2: tensor<4x5xf32> {fxhlo.name = "args_2", fxhlo.role = "input"},
    %arg3: tensor<5x2xf32> {fxhlo.name = "args_3", fxhlo.role = "input"}
  ) -> (
    tensor<2x2xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.dot_general %arg2, %arg3, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<4x5xf32>, tensor<5x2xf32>) -> tensor<4x2xf32>
    %1 = stablehlo.dot_general %arg1, %0, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
    %2 = stablehlo.dot_general %arg0, %1, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x2xf32>
    return %2 : tensor<2x2xf32>
  }
}
