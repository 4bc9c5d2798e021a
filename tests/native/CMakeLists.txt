# gpu_ops/ at NVIDIA's wave width, in the simulator. gfx1100 is only a way to get waves of 32.
gpu_ops_sources(kernels host wave32)
hip_units(units gfx1100 SOURCES ${kernels} FLAGS -ffp-contract=off)
hip_objects(objects wave32_host gfx1100 UNITS ${units} SOURCES ${host} tests/native/wave32.cpp)
add_simulator(sim_wave32 gfx1100 UNITS ${units} OBJECTS ${objects})
