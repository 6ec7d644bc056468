module {
  func.func @main(
    %arg0: tensor<10x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<5xi64> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<5x4xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = "stablehlo.gather"(%arg0, %arg1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 4>}> : (tensor<10x4xf32>, tensor<5xi64>) -> tensor<5x4xf32>
    return %0 : tensor<5x4xf32>
  }
}
