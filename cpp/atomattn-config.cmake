# What find_package(atomattn) loads. It defines atomattn::atomattn, the headers with what they need to compile.
include(CMakeFindDependencyMacro)
find_dependency(CUDAToolkit)
find_path(CUTLASS_INCLUDE_DIR cute/tensor.hpp REQUIRED)

if(NOT TARGET atomattn::atomattn)
  add_library(atomattn::atomattn INTERFACE IMPORTED)
  target_include_directories(atomattn::atomattn INTERFACE ${CMAKE_CURRENT_LIST_DIR}/../include ${CUTLASS_INCLUDE_DIR})
  target_compile_features(atomattn::atomattn INTERFACE cxx_std_20 cuda_std_20)
  target_compile_options(atomattn::atomattn INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(atomattn::atomattn INTERFACE CUDA::toolkit)
endif()
