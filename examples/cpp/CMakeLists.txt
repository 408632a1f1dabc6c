cmake_minimum_required(VERSION 3.26)
project(attend LANGUAGES CXX CUDA)

find_package(atomattn CONFIG REQUIRED)

add_executable(attend attend.cu)
target_link_libraries(attend PRIVATE atomattn::atomattn)
# With PTX, so that every GPU from Ampere on can run it.
set_target_properties(attend PROPERTIES CUDA_ARCHITECTURES 80)
