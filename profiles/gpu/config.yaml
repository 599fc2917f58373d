# One model job at a time on each GPU of CUDA_VISIBLE_DEVICES.
config: [models_at_once=gpus]
