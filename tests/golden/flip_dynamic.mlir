module {
  func.func @main(
    %arg0: tensor<?x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[n, 3]"}
  ) -> (
    tensor<?x3xf32> {fxhlo.name = "output", fxhlo.role = "output", fxhlo.shape = "[n, 3]"}
  ) {
    %0 = stablehlo.reverse %arg0, dims = [0] : tensor<?x3xf32>
    return %0 : tensor<?x3xf32>
  }
}
