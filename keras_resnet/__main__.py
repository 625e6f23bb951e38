from keras_resnet.cli.main import main

main()
