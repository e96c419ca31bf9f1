"""The main module of a process that a function's job spawns. It has the notebook's functions and classes."""

if __name__ == "__mp_main__":
    globals().update(__import__("_tensorshare._tensorshare_call")._tensorshare_call.load_in_worker())
