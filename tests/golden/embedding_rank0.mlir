module {
  func.func @main(
    %arg0: tensor<10x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<i64> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<4xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = "stablehlo.gather"(%arg0, %arg1) <{dimension_numbers = #stablehlo.gather<offset_dims = [0], collapsed_slice_dims = [0], start_index_map = [0]>, slice_sizes = array<i64: 1, 4>}> : (tensor<10x4xf32>, tensor<i64>) -> tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}
