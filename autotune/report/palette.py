"""The figures' colours. The first seven are Okabe and Ito's, which colour-blind readers tell apart."""

BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PURPLE, SKY, YELLOW = "#cc79a7", "#56b4e9", "#f0e442"
GREY, INK, BROWN, TEAL = "#8b949e", "#1f2328", "#8c6d31", "#0b525b"
