"""The loop IR: buffers, strided views of them, and the steps that read and write those."""
