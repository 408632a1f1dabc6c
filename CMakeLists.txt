cmake_minimum_required(VERSION 3.26)
project(atomattn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(cpp/archs.cmake)

pybind11_add_module(_C NO_EXTRAS cpp/module.cpp cpp/bind_params.cpp cpp/bind_atoms.cpp cpp/bind_launches.cpp
                    cpp/bind_layouts.cpp cpp/bind_locate.cpp cpp/bind_ops.cpp)
target_include_directories(_C PRIVATE include cpp)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)
install(TARGETS _C DESTINATION atomattn)
install(DIRECTORY include DESTINATION atomattn)
install(FILES cpp/atomattn-config.cmake DESTINATION atomattn/cmake)

if(ATOMATTN_ARCHS)
  include(cpp/kernels.cmake)
endif()
