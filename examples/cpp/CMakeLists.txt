cmake_minimum_required(VERSION 3.18)
project(tokencut_example CXX)

# Set CMAKE_PREFIX_PATH to ONNX Runtime's directory: a conda environment, or an unpacked release.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
# stb_image only decodes the input. Debian and Ubuntu package it as libstb-dev.
find_path(STB_INCLUDE stb_image.h PATH_SUFFIXES stb REQUIRED)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE} ${STB_INCLUDE})
target_link_libraries(detect PRIVATE ${ONNXRUNTIME_LIBRARY})
# conda-forge's build needs a newer libstdc++ than the compiler's, and loads it at run time.
target_link_options(detect PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)
