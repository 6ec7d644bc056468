module {
  func.func @main(
    %arg0: tensor<5xf16> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<5xf16> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.convert %arg0 : (tensor<5xf16>) -> tensor<5xf32>
    %1 = stablehlo.rsqrt %0 : tensor<5xf32>
    %2 = stablehlo.convert %1 : (tensor<5xf32>) -> tensor<5xf16>
    return %2 : tensor<5xf16>
  }
}
