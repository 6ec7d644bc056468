module {
  func.func @main(
    %arg0: tensor<?x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[rows, 4]"},
    %arg1: tensor<?x?xi64> {fxhlo.name = "args_1", fxhlo.role = "input", fxhlo.shape = "[batch, length]"}
  ) -> (
    tensor<?x?x4xf32> {fxhlo.name = "output", fxhlo.role = "output", fxhlo.shape = "[batch, length, 4]"}
  ) {
    %0 = "stablehlo.gather"(%arg0, %arg1) <{dimension_numbers = #stablehlo.gather<offset_dims = [2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2>, slice_sizes = array<i64: 1, 4>}> : (tensor<?x4xf32>, tensor<?x?xi64>) -> tensor<?x?x4xf32>
    return %0 : tensor<?x?x4xf32>
  }
}
