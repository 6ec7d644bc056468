module {
  func.func @main(
    %arg0: tensor<5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.rsqrt %arg0 : tensor<5xf32>
    return %0 : tensor<5xf32>
  }
}
