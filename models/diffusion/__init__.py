"""The frozen diffusion model: noising, sampling, ControlNets, LoRAs, and how adapters attach."""
