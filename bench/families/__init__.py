"""The family of cases behind each value of `layer` in a case file."""

from bench.case import Case
from bench.families.cells import Cell, LSTMScan, LSTMUpdate
from bench.families.conv_pool import ConvPool
from bench.families.converted import Converted
from bench.families.depth_models import DepthModel
from bench.families.recurrent import Recurrent
from bench.families.spatial import Decoder, Spatial
from bench.families.start_up import StartUp
from bench.families.streaming import Streaming

FAMILIES: dict[str, type[Case]] = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Recurrent),
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), Cell),
    "lstm_cell": LSTMUpdate,
    "lstm_scan": LSTMScan,
    "converted": Converted,
    "SpatialModel": Spatial,
    "decode_heatmaps": Decoder,
    "ConvReluPool": ConvPool,
    "depth-model": DepthModel,
    "stream": Streaming,
    "start-up": StartUp,
}
