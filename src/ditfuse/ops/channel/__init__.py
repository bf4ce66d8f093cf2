"""The ops of the channel template: what lies between the convolutions of a feature map."""
