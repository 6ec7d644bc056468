module {
  func.func @main(
    %arg0: tensor<3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<3xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %cst = stablehlo.constant dense<[1.000000e+00, 2.000000e+00, 3.000000e+00]> : tensor<3xf32>
    %0 = stablehlo.add %cst, %arg0 : tensor<3xf32>
    return %0 : tensor<3xf32>
  }
}
