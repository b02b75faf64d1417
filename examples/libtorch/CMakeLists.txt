# cmake -S . -B build -DCMAKE_PREFIX_PATH=$(python -c 'import torch_dtr as d; print(d.cmake_prefix_path)')
cmake_minimum_required(VERSION 3.24)
project(train LANGUAGES CXX)

find_package(dtr REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE dtr::dtr)
