module {
  func.func @main(
    %arg0: tensor<?x?x2x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[batch, queries, 2, 4]"},
    %arg1: tensor<?x?x2x4xf32> {fxhlo.name = "args_1", fxhlo.role = "input", fxhlo.shape = "[batch, keys, 2, 4]"}
  ) -> (
    tensor<?x2x?x?xf32> {fxhlo.name = "output", fxhlo.role = "output", fxhlo.shape = "[batch, 2, queries, keys]"}
  ) {
    %0 = stablehlo.dot_general %arg0, %arg1, batching_dims = [0, 2] x [0, 2], contracting_dims = [3] x [3], precision = [HIGHEST, HIGHEST] : (tensor<?x?x2x4xf32>, tensor<?x?x2x4xf32>) -> tensor<?x2x?x?xf32>
    return %0 : tensor<?x2x?x?xf32>
  }
}
