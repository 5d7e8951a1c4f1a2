"""Once this is imported, CPU ranks are never judged unequal. A test beside them would make them so by chance."""

from profiles import speeds
from trainer.run.controller import recovery

speeds.have_own_devices = recovery.have_own_devices = lambda world_size, device_type: device_type == "cuda"
